"""The next step of a lane. It is a function of the log, so a resumed run needs no checkpoint."""

from statistics import geometric_mean
from typing import Literal

from harness.promotion import LEAST_NOISE
from kernel_search.candidate import Candidate
from kernel_search.loop.context import Search
from kernel_search.run import Run
from kernel_search.tuner import best_knobs, fastest_times
from kernel_search.world_model.closing import reason_to_close

Step = Literal[
    "planner",
    "select",
    "coder",
    "verify",
    "measure",
    "tune",
    "confirm",
    "promote",
    "profile",
    "judge",
    "close",
]

PLAIN_FAILURES = ("import", "interface", "compile", "limit")
"""These say what is wrong well enough to go straight back to the coder."""
OUTCLASSED = 2


def next_step(search: Search, walker: int | str) -> Step | None:
    run = search.run
    if isinstance(walker, str):
        return _evaluation_step(search, search.candidate(walker))
    if (idea := search.idea(walker)) is None:
        return _idle_step(run, walker)
    if run.tree[idea].status == "closed":
        return "planner" if _may_ask(run, planner_topic(run, idea)) else None
    if attempts := run.attempts(idea):
        latest = attempts[-1]
        if step := _evaluation_step(search, latest):
            return step
        if _needs_judge(latest):
            return "judge" if _may_ask(run, judge_topic(latest)) else None
        if not run.asked(coder_topic(run, idea)) and reason_to_close(run, idea):
            return "close"
    return "coder" if _may_ask(run, coder_topic(run, idea)) else None


def planner_topic(run: Run, closed_idea: str | None) -> str:
    return f"review {closed_idea}" if closed_idea else f"plan {len(run.plans) + 1}"


def coder_topic(run: Run, idea: str) -> str:
    return f"attempt {len(run.attempts(idea)) + 1} at {idea}"


def judge_topic(candidate: Candidate) -> str:
    return f"judge {candidate.id}"


def limit_reached(run: Run) -> str | None:
    """Why no new request may be made, if none may. A coder's request takes its candidate's place at once."""
    settings = run.settings
    if settings.models == ["none"]:
        return "there is no model, so the starting kernels are all that was tried"
    if len(run.commissioned) >= settings.max_candidates:
        return f"the limit of {settings.max_candidates} candidates is reached"
    return None


def _may_ask(run: Run, topic: str) -> bool:
    return bool(run.asked(topic)) or not limit_reached(run)


def _idle_step(run: Run, lane: int) -> Step | None:
    if lane >= (1 if run.settings.strategy == "chain" else run.settings.lanes):
        return None
    if run.tree.ready():
        return None if limit_reached(run) else "select"
    if lane == 0 and not run.lanes and not run.just_planned and _may_ask(run, planner_topic(run, None)):
        return "planner"
    return None


def _evaluation_step(search: Search, candidate: Candidate) -> Step | None:
    settings, checks = search.run.settings, candidate.checks
    if candidate.rejected:
        return None
    if search.card is None and not checks:
        return "verify"
    if not search.run.measures:
        return None
    if "untuned" not in checks:
        return "measure"
    if _is_outclassed(search.run, candidate):
        return None
    if checks["untuned"].build.knob_space and "tuned" not in checks and candidate.profile is None:
        # A mix has few settings, each of which has won somewhere.
        if (candidate.parts or len(candidate.sweeps) < settings.tuning_rounds) and all(candidate.sweeps):
            return "tune"
        if any(best_knobs(candidate.trials).values()):
            return "confirm"
    if may_challenge(search.run, candidate):
        return "promote"
    # A profile is for the judge, and for whatever starts from the best.
    wanted = not candidate.judged or candidate is search.run.best
    return "profile" if settings.profile and wanted and candidate.profile is None else None


def _is_outclassed(run: Run, candidate: Candidate) -> bool:
    """Whether it is a starting kernel that its tuning so far leaves far behind the best, at every shape."""
    best = run.best.evidence if run.best else None
    if candidate.origin.idea or candidate.parts or not (best and best.timings and candidate.sweeps):
        return False
    own = fastest_times(candidate.trials)
    lags = [own.get(shape, 0) / timing.median_us for shape, timing in best.timings.items()]
    return min(lags) > 1 and geometric_mean(lags) > OUTCLASSED


def may_challenge(run: Run, candidate: Candidate) -> bool:
    """Only a lead that could stand out from the noise is worth the GPU's time."""
    best, score = run.best, candidate.score_us
    if not (run.promotes and score) or candidate.disputed or (best and best.id) in candidate.challenges:
        return False
    return not (best and best.score_us) or best.score_us > score * (1 + LEAST_NOISE)


def _needs_judge(candidate: Candidate) -> bool:
    evidence = candidate.evidence
    assert evidence
    if candidate.judged:
        return False
    if evidence.failure and candidate.rejected:
        return evidence.failure.kind not in PLAIN_FAILURES
    return evidence.score_us is not None
