"""The nodes that gather evidence. They are the only writers of times and verdicts."""

import asyncio
import math
from datetime import UTC, datetime

from pydantic_core import to_json

from experiment_log.events import BaselineTimed, CardFound, Challenged, Checked, Profiled, Stage, Swept
from harness import benchmark
from harness import profile as ncu
from harness import verify as verdicts
from harness.evidence import Card, Knobs, Promotion, Trial
from harness.jobs import source_hash
from harness.promotion import Entrant, challenge
from kernel_search import tuner
from kernel_search.candidate import Candidate
from kernel_search.errors import NoGpu
from kernel_search.loop.context import Search
from kernel_search.loop.routing import may_challenge


async def verify(search: Search, walker: int | str) -> None:
    """With no GPU: compile, then verify under Triton's interpreter."""
    await _check(search, search.candidate(walker), "without_gpu", {}, None)


async def measure(search: Search, walker: int | str) -> None:
    """Verify and time at the default knobs."""
    candidate = search.candidate(walker)
    await _check(search, candidate, "untuned", {}, _need_gpu(search, candidate))


async def tune(search: Search, walker: int | str) -> None:
    """One round: compile a batch of settings side by side, then time those that fit."""
    run, candidate = search.run, search.candidate(walker)
    card = _need_gpu(search, candidate)
    fingerprint = _fingerprint(search, candidate, card, candidate.sweeps, run.settings.settings_per_round)
    if _reuse(search, candidate, "swept", fingerprint):
        return
    job, space = search.job(candidate), candidate.checks["untuned"].build.knob_space
    shapes = job.outline.shapes
    settings = tuner.next_settings(
        space, shapes, candidate.trials, run.settings.settings_per_round, run.header.seed
    )
    cases = [job.timed_cases(dict.fromkeys(shapes, knobs)) for knobs in settings]
    compiled = await asyncio.gather(*(search.workers.compile(job, share, spread=False) for share in cases))
    outcomes = [(knobs, each.build.failure) for knobs, each in zip(settings, compiled, strict=True)]
    trials = [
        Trial.failed(shape, knobs, failure) for knobs, failure in outcomes if failure for shape in shapes
    ]
    if fitting := [knobs for knobs, failure in outcomes if not failure]:
        trials += await search.workers.on_gpu(card, benchmark.sweep, job, fitting, using=compiled)
    run.record(
        Swept(candidate=candidate.id, round=len(candidate.sweeps) + 1, trials=trials, fingerprint=fingerprint)
    )


async def confirm(search: Search, walker: int | str) -> None:
    """Verify and time afresh with the tuner's picks, as its own times favour whatever was lucky."""
    candidate = search.candidate(walker)
    await _check(search, candidate, "tuned", tuner.best_knobs(candidate.trials), _need_gpu(search, candidate))


async def promote(search: Search, walker: int | str) -> None:
    """Bids take turns, the fastest first, since one that wins makes the slower ones needless."""
    run, name = search.run, search.candidate(walker).id
    search.bidders.add(name)
    try:
        async with search.bidding:
            waiting = [run.candidates[other] for other in sorted(search.bidders)]
            due = [each for each in waiting if not each.rejected and may_challenge(run, each)]
            if any(each.id == name for each in due):
                await _bid(search, min(due, key=lambda each: each.score_us or math.inf))
    finally:
        search.bidders.discard(name)


async def _bid(search: Search, candidate: Candidate) -> None:
    """The candidate looks faster than the best. Hold it to more, and time the two in turns."""
    run = search.run
    card, incumbent = _need_gpu(search, candidate), run.best
    entrants = [Entrant(search.job(c), c.evidence) for c in (candidate, incumbent) if c and c.evidence]
    fingerprint = _fingerprint(search, candidate, card, [(e.job.source, e.evidence.knobs) for e in entrants])
    against = incumbent.id if incumbent else None
    if _reuse(search, candidate, "challenged", fingerprint, incumbent=against):
        return
    compiled = await asyncio.gather(
        *(search.workers.compile(e.job, e.job.cases(e.evidence.knobs)) for e in entrants)
    )
    if failure := compiled[0].build.failure:
        outcome = Promotion(failure=failure)
    else:
        rival = entrants[1] if incumbent else None
        outcome = await search.workers.on_gpu(card, challenge, entrants[0], rival, using=compiled)
    run.record(
        Challenged(candidate=candidate.id, incumbent=against, promotion=outcome, fingerprint=fingerprint)
    )


async def profile(search: Search, walker: int | str) -> None:
    candidate = search.candidate(walker)
    card, job, evidence = _need_gpu(search, candidate), search.job(candidate), candidate.evidence
    assert evidence
    fingerprint = _fingerprint(search, candidate, card, evidence.knobs)
    if _reuse(search, candidate, "profiled", fingerprint):
        return
    compiled = await search.workers.compile(job, job.timed_cases(evidence.knobs), spread=False)
    counters = await search.workers.on_gpu(card, ncu.profile, job, evidence, using=[compiled])
    # Trouble with ncu is the machine's, and may be mended by the next run.
    search.run.record(
        Profiled(
            candidate=candidate.id, profile=counters, fingerprint="" if counters.problem else fingerprint
        )
    )


async def time_baselines(search: Search) -> None:
    """The first use of a GPU, which may be one that has just joined."""
    run = search.run
    if search.card is None and search.workers.offers(run.wanted):
        search.card = await search.workers.find_card(run.wanted)
        if search.card and not run.card:
            run.record(CardFound(card=search.card))
    for name in (*benchmark.BASELINES, *run.header.outline.baselines):
        if search.card and name not in run.baselines:
            arguments = run.header.target, name, run.header.seed, run.settings.timeout
            baseline = await search.workers.on_gpu(search.card, benchmark.time_baseline, *arguments)
            run.record(BaselineTimed(baseline=baseline))


async def _check(
    search: Search, candidate: Candidate, stage: Stage, tuned: dict[str, Knobs], card: Card | None
) -> None:
    fingerprint = _fingerprint(search, candidate, card, stage, tuned)
    if _reuse(search, candidate, "checked", fingerprint):
        return
    job = search.job(candidate)
    compiled = await search.workers.compile(job, job.cases(tuned))
    if (build := compiled.build).failure:
        evidence = job.evidence(build, build.failure)
    elif card:
        evidence = await search.workers.on_gpu(
            card, verdicts.measure, job, build, card, tuned, using=[compiled]
        )
    else:
        evidence = await search.workers.on_cpu(verdicts.interpret, job, build)
        if (failure := evidence.failure) and failure.kind == "timeout":
            # The interpreter cannot tell a hang from its own slowness, so this is no result to reuse.
            fingerprint = ""
            if search.run.measures:
                left_to_gpu = failure.model_copy(update={"kind": "unsupported"})
                evidence = evidence.model_copy(update={"failure": left_to_gpu})
    search.run.record(
        Checked(candidate=candidate.id, stage=stage, evidence=evidence, fingerprint=fingerprint)
    )


def _fingerprint(search: Search, candidate: Candidate, card: Card | None, *inputs: object) -> str:
    header = search.run.header
    set_up = (
        search.workers.toolchain(card),
        card,
        header.arch,
        header.target.name,
        header.target.source,
        search.run.settings.timeout,
    )
    return source_hash(to_json([set_up, candidate.origin.source_hash, inputs]).decode())


def _reuse(search: Search, candidate: Candidate, kind: str, fingerprint: str, **changes: object) -> bool:
    """Copy the result of the same step from an earlier run, if there is one."""
    run = search.run
    found = run.settings.memory and run.log.measurement(kind, fingerprint)
    if found:
        copied = {"candidate": candidate.id, "reused_from": found.reused_from or found.candidate}
        run.record(found.model_copy(update=copied | changes | {"at": datetime.now(UTC)}))
    return bool(found)


def _need_gpu(search: Search, candidate: Candidate) -> Card:
    if search.card is None:
        raise NoGpu(f"{candidate.id} needs measuring: resume with a free {search.run.wanted}")
    return search.card
