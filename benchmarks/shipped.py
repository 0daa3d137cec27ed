"""A target's shipped kernel beside the libraries that it names, as a table in Markdown. It needs a GPU."""

import argparse
import sys
from statistics import geometric_mean

from harness.benchmark import BASELINES, time_baseline
from harness.check import check
from harness.jobs import DEFAULT_TIMEOUT
from harness.survey import choose_architecture, find_card, outline_target
from harness.target import locate_target, read_target, shipped_kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="mxfp4_moe")
    parser.add_argument("--with-reference", action="store_true", help="time it too, eager and compiled")
    options = parser.parse_args()
    if (card := find_card()) is None:
        sys.exit("there is no GPU")
    path, arch = locate_target(options.target), choose_architecture(None, card)
    target, kernel = read_target(path), shipped_kernels(path, arch.name)[-1]
    evidence = check(target, kernel.read_text(), with_profile=False)
    if evidence.failure:
        sys.exit(evidence.failure.message)

    rivals = {}
    libraries = outline_target(target, arch, card, DEFAULT_TIMEOUT).baselines
    for name in (*BASELINES * options.with_reference, *libraries):
        baseline = time_baseline(target, name, evidence.seed, DEFAULT_TIMEOUT)
        if baseline.problem:
            print(f"{name} has no time: {baseline.problem}", file=sys.stderr)
        else:
            rivals[name] = baseline.timings
    if not rivals:
        sys.exit("no rival has a time: install one, or give --with-reference")

    print(f"| shape | floor | {kernel.name} | {' | '.join(rivals)} | speed-up |")
    print("|---" * (4 + len(rivals)) + "|")
    leads = []
    for result in evidence.shapes:
        if result.timing:
            theirs = [timings[result.shape].median_us for timings in rivals.values()]
            leads.append(min(theirs) / result.timing.median_us)
            cells = [f"{us:.1f}" if us else "-" for us in (result.floor_us, result.timing.median_us, *theirs)]
            print(f"| {result.shape} | {' | '.join(cells)} | {leads[-1]:.2f} |")
    share = f", and at {evidence.floor_share:.1%} of the floor" if evidence.floor_share else ""
    print(
        f"\n{card.name}, microseconds. {geometric_mean(leads):.3f}x the fastest rival of each shape{share}."
    )


if __name__ == "__main__":
    main()
