"""A simulated compiler and GPU, under the names of the harness's functions. No time here is real.

A "kernel" is a line such as `run = 80`, which takes 80 us at its defaults and half of that once tuned.
"""

from harness.evidence import Baseline, Build, Failure, Profile, Promotion, ShapeResult, Timing, Trial
from harness.promotion import weigh

BUILD = Build(knob_space={"BLOCK": [1, 2, 4]})


def timing(us):
    return Timing(median_us=us, spread=0, calls=30, method="cuda_graph")


def time_of(job, knobs):
    return float(job.source.split()[2]) / (2 if knobs == {"BLOCK": 2} else 1)


def compile_kernel(job, cases):
    if "typo" in job.source:
        return Build(failure=Failure(kind="compile", message="no name 'tl7'"))
    too_large = cases[0].knobs == {"BLOCK": 4}
    return Build(failure=Failure(kind="limit", message="too large")) if too_large else BUILD


def interpret(job, build):
    if "laborious" in job.source:
        return job.evidence(build, Failure(kind="timeout", message="stopped after 120 s"))
    return job.evidence(build, None, [ShapeResult(shape="n=1", knobs={}, error=0, tolerance=1)])


def time_baseline(target, name, seed, timeout):
    return Baseline(name=name, timings={"n=1": timing(1000)})


def measure(job, build, card, tuned):
    knobs = tuned.get("n=1", {})
    if "wrong" in job.source or (knobs and "fragile" in job.source):
        return job.evidence(build, Failure(kind="wrong_output", message="off by one"), [], card)
    took = timing(time_of(job, knobs))
    result = ShapeResult(shape="n=1", knobs=knobs, error=0, tolerance=1, timing=took, floor_us=10)
    return job.evidence(build, None, [result], card)


def sweep(job, settings):
    return [Trial(shape="n=1", knobs=knobs, median_us=time_of(job, knobs)) for knobs in settings]


def profile(job, evidence):
    counters = {
        "dram": 20,
        "compute": 20,
        "tensor_cores": 0,
        "issue_slots": 20,
        "occupancy": 50,
        "waves": 4,
    }
    launch = {"shape": "n=1", "name": "k", "duration_us": 1, "stalls": {"long_scoreboard": 80}}
    return Profile(kernels=[launch | counters])


def challenge(challenger, incumbent):
    """A "stray" kernel fails its bid, a "lucky" one loses its duel, and a "flaky" one fails as incumbent."""
    failure = Failure(kind="out_of_bounds", message="read past the end")
    if "stray" in challenger.job.source:
        return Promotion(failure=failure)
    if incumbent is None:
        return Promotion()
    if "flaky" in incumbent.job.source:
        return Promotion(incumbents_failure=failure)
    ratio = incumbent.evidence.score_us / challenger.evidence.score_us
    return weigh([1 if "lucky" in challenger.job.source else ratio] * 4)
