"""How quickly verdicts come, and how steady their times are. With no GPU, only the first is measured."""

import argparse
import secrets
import statistics
import subprocess
import sys
import time

from harness.compile import compile_kernel
from harness.evidence import Evidence
from harness.jobs import Job
from harness.promotion import Entrant, duel
from harness.survey import choose_architecture, find_card, outline_target
from harness.target import locate_target, read_target, shipped_kernels
from harness.verify import interpret, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="rmsnorm")
    parser.add_argument("--verdicts", type=int, default=5)
    parser.add_argument("--duels", type=int, default=50)
    parser.add_argument("--no-new-process", action="store_true", help="skip the comparison with one")
    options = parser.parse_args()
    path, card = locate_target(options.target), find_card()
    target, arch = read_target(path), choose_architecture(None, card)
    kernel, outline = shipped_kernels(path, arch.name)[-1], outline_target(target, arch, card, 120)

    def judge() -> tuple[Entrant, float]:
        job = Job(
            target=target, outline=outline, source=kernel.read_text(), arch=arch, seed=secrets.randbits(31)
        )
        build = compile_kernel(job, job.cases({}))
        began = time.perf_counter()
        evidence: Evidence = measure(job, build, card, {}) if card else interpret(job, build)
        if evidence.failure:
            sys.exit(evidence.failure.message)
        return Entrant(job, evidence), time.perf_counter() - began

    judge()
    began = time.perf_counter()
    entrants, seconds = zip(*(judge() for _ in range(options.verdicts)), strict=True)
    warm = (time.perf_counter() - began) / options.verdicts
    print(f"{target.name} on {card.name if card else 'the interpreter, untimed'}")
    print(f"a verdict on a compiled kernel: {statistics.median(seconds):.2f} s, at most {max(seconds):.2f}")
    print(f"with the compile step: {warm:.2f} s")
    if not options.no_new_process:
        command = [sys.executable, "-m", "kernel_search", "check", "--no-profile", "--target", path, kernel]
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        cold = time.perf_counter() - began
        print(f"in a new process: {cold:.1f} s ({cold / warm:.1f}x)")
    if card:
        scores = [entrant.evidence.score_us for entrant in entrants]
        print(f"its scores differ by up to {max(scores) / min(scores) - 1:.2%}")
        duels = [duel(entrants[0], entrants[-1]) for _ in range(options.duels)]
        if failures := [failure for d in duels if (failure := d.failure or d.incumbents_failure)]:
            sys.exit(failures[0].message)
        gains = [d.gain for d in duels]
        if gains:
            wins = sum(d.won for d in duels)
            print(f"it beat itself in {wins} of {len(duels)} duels, at {min(gains):.4f} to {max(gains):.4f}x")


if __name__ == "__main__":
    main()
