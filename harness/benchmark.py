"""Times that are not verdicts: the baselines, and the tuner's trials."""

from harness.evidence import Baseline, Knobs, Trial
from harness.jobs import Case, Job
from harness.survey import check_room
from harness.target import Target
from harness.verify import run_timed

BASELINES = ("eager", "torch.compile")
"""Of the reference. A target may add its own."""


def time_baseline(target: Target, name: str, seed: int, timeout: float) -> Baseline:
    """Time it on the inputs that kernels get. It holds the GPU, and so has only `timeout` for each shape."""
    outcome = run_timed("baselines.time_reference", (target, name, seed), Baseline, timeout)
    check_room(outcome.failure)
    return Baseline(name=name, problem=outcome.failure.headline) if outcome.failure else outcome.results[0]


def sweep(job: Job, settings: list[Knobs]) -> list[Trial]:
    """Try every setting at every timed shape. One that crashes or hangs is not tried again."""
    cases = [Case(shape=shape, knobs=knobs) for shape in job.outline.shapes for knobs in settings]
    trials: list[Trial] = []
    while cases:
        outcome = run_timed("sweep.try_cases", (job, cases), Trial, job.timeout)
        check_room(outcome.failure)
        trials += outcome.results
        cases = cases[len(outcome.results) :]
        if outcome.failure and cases:
            culprit = cases[0].knobs
            trials += [Trial.failed(c.shape, culprit, outcome.failure) for c in cases if c.knobs == culprit]
            cases = [case for case in cases if case.knobs != culprit]
    return trials
