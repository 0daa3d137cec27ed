"""Evidence, runs and requests, laid out for people."""

from collections.abc import Iterator

from experiment_log.events import Requested
from harness.evidence import Evidence, Profile
from harness.rules import load_rules
from kernel_search.batch.scores import Scores
from kernel_search.cli.output import Block, table
from kernel_search.replay import Comparison
from kernel_search.summary import Best, CandidateSummary, ModelUse, Summary
from kernel_search.text import describe_knobs, describe_method, figure

MOST_CANDIDATES = 30


def verdict(found: Evidence) -> str:
    """The evidence in one line."""
    if found.failure:
        place = f" at {found.failure.where}" if found.failure.where else ""
        return f"{found.verdict} ({found.failure.kind}){place}: {found.failure.headline}"
    if found.card and found.score_us:
        share = f", {found.floor_share:.1%} of the floor" if found.floor_share else ""
        return f"passed on {found.card.name}: {found.score_us:.1f} us{share}"
    return f"passed: compiles for {found.arch}, never run on it; {_interpreted(len(found.shapes))}; not timed"


def evidence(found: Evidence, operation: str) -> Iterator[Block]:
    yield verdict(found)
    if found.failure:
        yield from found.failure.message.splitlines()[1:]
    yield from found.build.notes
    yield from (f"ptxas remarks: {remark}" for remark in found.build.remarks)
    if found.variations:
        yield f"It was also right under these variations of the inputs: {', '.join(found.variations)}."
    if found.build.glue_share:
        yield f"Torch's own operators move {found.build.glue_share:.1%} of its bytes."
    if found.build.kernels:
        yield ""
        yield table(
            [
                f"kernel ({found.build.compiler})",
                ">warps",
                ">registers",
                ">spilled bytes",
                ">shared bytes",
                "machine code has",
            ],
            (
                map(
                    str,
                    (
                        k.name,
                        k.warps,
                        k.registers,
                        k.spill_bytes,
                        k.shared_bytes,
                        "(not read)" if k.features is None else ", ".join(k.features) or "none of note",
                    ),
                )
                for k in found.build.kernels
            ),
        )
    if found.timings:
        yield ""
        yield from _times(found)
    elif found.shapes:
        yield ""
        yield table(
            ["shape", ">error", ">tolerance"],
            ((s.shape, f"{s.error:.2g}", f"{s.tolerance:.3g}") for s in found.shapes),
        )
    if found.profile:
        yield ""
        yield _profile(found.profile)
    for diagnosis in load_rules(found.arch, operation).diagnose(found):
        places, skills = "; ".join(diagnosis.launches), ", ".join(diagnosis.rule.skills)
        yield f"{places}: {diagnosis.rule.bottleneck}. Skills: {skills}."


def summary(run: Summary) -> Iterator[Block]:
    yield f"Run {run.id} of {run.target} for {run.arch}, with model {run.model}."
    yield f"It is {run.status}, after {run.minutes:.1f} minutes."
    yield from (f"  - {reason}" for reason in run.reasons)
    if run.candidates:
        yield ""
        if len(run.candidates) > MOST_CANDIDATES:
            yield f"The last {MOST_CANDIDATES} of {len(run.candidates)} candidates; --json has all."
        yield table(
            ["candidate", "name", "verdict", ">untuned us", ">tuned us", "evidence"],
            (
                (c.id, c.name, c.verdict, figure(c.untuned_us), figure(c.score_us), _grounds(c))
                for c in run.candidates[-MOST_CANDIDATES:]
            ),
        )
    if run.ideas:
        yield ""
        yield table(
            ["idea", "under", "status", ">predicted gain", ">measured gain"],
            (
                (i.id, i.parent or "", i.status, f"{i.predicted_gain:.2f}", figure(i.measured_gain, ".2f"))
                for i in run.ideas
            ),
        )
    yield ""
    if run.best:
        yield from _best(run.best)
    elif run.card is None:
        yield "Not measured, for want of a GPU: times, speed-ups, share of the floor, tuning and profiles."
    else:
        yield "There is no best yet: no kernel has both passed on the GPU and been promoted."
    yield from (
        f"The {name} baseline has no time: {problem}" for name, problem in run.baseline_problems.items()
    )
    yield f"Failures: {', '.join(f'{count} {kind}' for kind, count in run.failures.items()) or 'none'}."
    if run.models:
        yield ""
        yield table(
            ["model", ">calls", ">tokens in", ">of which cached", ">tokens out", "dollars"],
            (
                (
                    use.model,
                    *(f"{n:,}" for n in (use.calls, use.input_tokens, use.cached_tokens, use.output_tokens)),
                    _dollars(use),
                )
                for use in run.models
            ),
        )


def replay(found: Comparison, operation: str) -> Iterator[Block]:
    yield from evidence(found.evidence, operation)
    yield ""
    yield f"{found.candidate} was {found.logged_verdict or 'not checked'}, and is now {found.verdict}."
    if found.ratios:
        yield table(
            ["shape", ">time now / logged"], ((s, f"{ratio:.3f}") for s, ratio in found.ratios.items())
        )
    else:
        yield "No times are compared: that takes two, by the same method on the same model of card."


def batch(scores: Scores) -> Iterator[Block]:
    yield table(
        ["target", "run", "status", "verdict", ">best us", ">speed-up", ">SOL score", ">dollars"],
        (
            (
                *(row.target, row.run or "-", row.status or "left out", row.verdict or "-"),
                *(figure(row.score_us), figure(row.speedup, ".2f"), figure(row.sol_score, ".2f")),
                "unknown" if row.dollars is None else f"{row.dollars:.2f}",
            )
            for row in scores.targets
        ),
    )
    yield ""
    for row in scores.targets:
        if row.problem or row.status == "waiting":
            yield f"{row.target}: {row.problem or '; '.join(row.reasons[:3])}"
    cost = "an unknown cost" if scores.dollars is None else f"{scores.dollars:.2f} dollars"
    yield f"Batch {scores.name}: {scores.passed} of {len(scores.targets)} targets passed, for {cost}."
    if scores.geometric_mean:
        yield (
            f"Over the fastest baseline, the {scores.compared} that were timed have a geometric mean of "
            f"{scores.geometric_mean:.2f}x. Of all targets, {scores.share_faster:.0%} are faster than it."
        )
    else:
        yield "None has been timed beside a baseline, so there are no speed-ups."


def requests(waiting: list[Requested]) -> Iterator[Block]:
    for request in waiting:
        yield f"===== {request.id} ({request.role}): {request.topic} =====\n{request.prompt}\n"
    yield f"{len(waiting)} pending." + " Answer with `kernel-search reply ID FILE`." * bool(waiting)


def _best(best: Best) -> Iterator[Block]:
    yield from _times(best.evidence)
    yield ""
    yield f"Best: {best.id} ({best.name}), {verdict(best.evidence)}."
    if best.speedup:
        yield f"  {best.speedup:.2f}x as fast as the fastest baseline of each shape"
    yield from (f"    {speedup:.2f}x as fast as {name}" for name, speedup in best.speedups.items())
    if best.sol_score is not None:
        yield f"  Its SOL score is {best.sol_score:.2f}; the fastest baseline's is 0.5, and the floor's 1."
    yield from (f"  It {account}." for account in best.challenges)
    if others := {shape: winner for shape, winner in best.by_shape.items() if winner.candidate != best.id}:
        yield f"With other kernels at the shapes where they win, it comes to {best.mixed_us:.1f} us:"
        yield from (f"  {shape}: {w.candidate}, {w.timing.median_us:.1f} us" for shape, w in others.items())


def _dollars(use: ModelUse) -> str:
    if not use.calls_of_unknown_cost:
        return f"{use.known_dollars:.2f}"
    return (
        f"{use.known_dollars:.2f}, and {use.calls_of_unknown_cost} unknown"
        if use.known_dollars
        else "unknown"
    )


def _times(found: Evidence) -> Iterator[Block]:
    yield table(
        ["shape", ">us", ">spread", ">wall us", ">floor us", ">error", "knobs"],
        (
            (
                s.shape,
                f"{t.median_us:.1f}",
                f"{t.spread:.1%}",
                figure(t.wall_us),
                figure(s.floor_us),
                f"{s.error:.2g}",
                describe_knobs(s.knobs),
            )
            for s in found.shapes
            if (t := s.timing)
        ),
    )
    yield describe_method(found.timings.values())


def _profile(profile: Profile) -> Block:
    if profile.problem:
        return f"No hardware counters: {profile.problem}"
    return table(
        [
            "shape",
            "kernel (ncu)",
            ">us",
            ">DRAM %",
            ">tensor %",
            ">issue %",
            ">occupancy %",
            "limited by",
            "stalls",
        ],
        (
            (
                k.shape,
                k.name[:32],
                *map(figure, (k.duration_us, k.dram, k.tensor_cores, k.issue_slots, k.occupancy)),
                k.limiter or "-",
                ", ".join(f"{name} {share:.0f}%" for name, share in k.stalls.items()),
            )
            for k in profile.kernels
        ),
    )


def _grounds(candidate: CandidateSummary) -> str:
    if candidate.disputed:
        return f"but since rejected: {candidate.disputed[:90]}"
    if candidate.failure:
        return f"{candidate.failure.kind}: {candidate.failure.headline[:110]}"
    if candidate.verified_on == "interpreter":
        return f"compiles; {_interpreted(candidate.verified_shapes)}"
    return (
        f"right on {candidate.verified_shapes} shapes on the GPU"
        if candidate.verified_on
        else "not checked yet"
    )


def _interpreted(shapes: int) -> str:
    return f"right on {shapes} small shape{'s' * (shapes != 1)} under Triton's interpreter"
