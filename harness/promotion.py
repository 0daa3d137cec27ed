"""What a kernel must go through to become the best: every hidden shape, the sanitizer, and a duel."""

import math
from dataclasses import dataclass
from statistics import fmean, geometric_mean, stdev

from harness.evidence import Evidence, Failure, Promotion, ShapeResult
from harness.jobs import Job
from harness.sandbox import Outcome
from harness.sanitizer import sanitize
from harness.tools import ToolTrouble
from harness.verify import call_and_check

ROUNDS = 4
STUDENTS_T = 4.54
"""One-sided, at 99%, for the mean of so many rounds."""
LEAST_NOISE = 0.01
"""Times drift by about this much between processes, which the spread within one does not show."""


@dataclass
class Entrant:
    job: Job
    evidence: Evidence

    def __post_init__(self) -> None:
        self.job = self.job.model_copy(update={"thorough": True})

    def time(self, round: int, in_graph: bool) -> Outcome[ShapeResult]:
        """In processes of its own, so that neither can touch the other, and with its outputs checked."""
        job = self.job.model_copy(update={"seed": self.job.seed + round})
        return call_and_check(job, job.timed_cases(self.evidence.knobs), on_gpu=True, in_graph=in_graph)


def challenge(challenger: Entrant, incumbent: Entrant | None) -> Promotion:
    job = challenger.job
    cases = job.check_cases(challenger.evidence.knobs)
    if cases and (failure := call_and_check(job, cases, on_gpu=True).failure):
        return Promotion(failure=failure)
    found = duel(challenger, incumbent) if incumbent else Promotion()
    if not found.won:
        return found
    try:
        failure = sanitize(job, cases or job.timed_cases(challenger.evidence.knobs)[:1])
    except ToolTrouble as trouble:
        return found.model_copy(update={"unsanitized": str(trouble)})
    return found.model_copy(update={"failure": failure})


def weigh(ratios: list[float]) -> Promotion:
    """From each round's ratio of the incumbent's score to the challenger's."""
    logs = list(map(math.log, ratios))
    noise = max(LEAST_NOISE, STUDENTS_T * stdev(logs) / math.sqrt(len(logs)))
    return Promotion(gain=math.exp(fmean(logs)), noise=noise)


def duel(challenger: Entrant, incumbent: Entrant) -> Promotion:
    """They take turns to go first. If either cannot be captured in a graph, both are timed without.

    It ends early if the challenger has fallen well short of the lead that it needs.
    """
    entrants = [challenger, incumbent]
    in_graph = all(
        t.method == "cuda_graph" for entrant in entrants for t in entrant.evidence.timings.values()
    )
    ratios = []
    for round in range(ROUNDS):
        scores = [math.nan, math.nan]
        for side in (1, 0) if round % 2 else (0, 1):
            outcome = entrants[side].time(round, in_graph)
            if outcome.failure:
                return _forfeit(outcome.failure, by_challenger=side == 0)
            scores[side] = geometric_mean(r.timing.median_us for r in outcome.results if r.timing)
        ratios.append(scores[1] / scores[0])
        if geometric_mean(ratios) < 1 + LEAST_NOISE / 2:
            return Promotion(gain=geometric_mean(ratios), noise=LEAST_NOISE)
    return weigh(ratios)


def _forfeit(failure: Failure, by_challenger: bool) -> Promotion:
    return Promotion(failure=failure) if by_challenger else Promotion(incumbents_failure=failure)
