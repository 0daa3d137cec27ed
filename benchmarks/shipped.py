"""Each built-in target's shipped kernel beside its baselines, as one table in Markdown. It needs a GPU."""

import argparse
import sys
from collections.abc import Iterator
from statistics import geometric_mean

from harness.benchmark import BASELINES, time_baseline
from harness.check import check
from harness.evidence import Card
from harness.jobs import DEFAULT_TIMEOUT
from harness.survey import choose_architecture, find_card, outline_target
from harness.target import built_in_names, locate_target, read_target, shipped_kernels

ORACLES = ("mxfp4_moe",)
"""Their references loop on the host, and are no rivals."""
HEADINGS = ("shape", "floor", "kernel", "share", "speed-up", "baselines", "", "", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", nargs="+", default=built_in_names())
    options = parser.parse_args()
    if (card := find_card()) is None:
        sys.exit("there is no GPU")
    print(f"{card.name}, microseconds. A speed-up is over the fastest baseline of its row.\n")
    print(line(*HEADINGS), "|---" * len(HEADINGS) + "|", sep="\n")
    for name in options.target:
        print(*rows(name, card), sep="\n", flush=True)


def rows(name: str, card: Card) -> Iterator[str]:
    path, arch = locate_target(name), choose_architecture(None, card)
    target, kernel = read_target(path), shipped_kernels(path, arch.name)[-1]
    evidence = check(target, kernel.read_text(), with_profile=False)
    if evidence.failure:
        sys.exit(f"{name}: {evidence.failure.message}")

    rivals = {}
    libraries = outline_target(target, arch, card, DEFAULT_TIMEOUT).baselines
    for rival in (*BASELINES * (name not in ORACLES), *libraries):
        baseline = time_baseline(target, rival, evidence.seed, DEFAULT_TIMEOUT)
        if baseline.problem:
            print(f"{name}: {rival} has no time: {baseline.problem}", file=sys.stderr)
        else:
            rivals[rival] = baseline.timings

    yield line(f"**{name}**", "", f"`{kernel.name}`", "", "", *(f"*{rival}*" for rival in rivals))
    table = []
    for result in evidence.shapes:
        if result.timing:
            own, floor = result.timing.median_us, result.floor_us or 0
            theirs = [timings[result.shape].median_us for timings in rivals.values()]
            table.append((floor, own, floor / own, min(theirs, default=0) / own, *theirs))
            yield figures(result.shape, *table[-1])
    means = (geometric_mean(column) if all(column) else 0 for column in zip(*table, strict=True))
    yield figures("geometric mean", *means)


def figures(label: str, floor: float, own: float, share: float, lead: float, *theirs: float) -> str:
    """A zero stands for a figure that there is none of."""
    cells = [(floor, ".1f"), (own, ".1f"), (share, ".0%"), (lead, ".2f"), *((us, ".1f") for us in theirs)]
    return line(label, *(format(value, style) if value else "-" for value, style in cells))


def line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
