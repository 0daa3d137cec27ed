"""Values as text for people. What kernels and models write is kept from acting as anything else."""

import re
from collections.abc import Collection, Mapping

from harness.evidence import Promotion, Timing

UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
"""Control codes, and the marks that make a line read in another order than it runs."""
FORMULA = re.compile(r"[\t\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
TIMED_CALLS = {"cuda_graph": "CUDA graph replays", "cuda_events": "calls between CUDA events"}


def printable(text: str) -> str:
    return UNPRINTABLE.sub("?", text)


def spreadsheet_cell(text: str) -> str:
    return "'" * bool(FORMULA.match(text)) + printable(text)


def describe_knobs(knobs: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in knobs.items()) or "defaults"


def figure(value: float | None, form: str = ".1f") -> str:
    return "-" if value is None or value != value else format(value, form)  # pandas has NaN for None.


def describe_method(timings: Collection[Timing]) -> str:
    counts = sorted(timing.calls for timing in timings)
    count = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
    calls = " or ".join(sorted({TIMED_CALLS[timing.method] for timing in timings}))
    return f"Medians of {count} {calls} from a cold L2. The spread is the interquartile range."


def describe_promotion(found: Promotion, incumbent: str | None) -> str:
    if found.failure:
        return f"was rejected in its bid to be the best: {found.failure.headline}"
    if found.incumbents_failure:
        return f"challenged {incumbent}, which failed: {found.incumbents_failure.headline}"
    duel = (
        f", at {found.gain:.3f}x the speed of {incumbent} with noise of {found.noise:.1%}"
        if found.gain
        else ""
    )
    if not found.won:
        return f"was not promoted{duel}"
    return f"was promoted{duel}; {found.unsanitized or 'compute-sanitizer is clean'}"
