"""Verdicts. One process calls the kernel; another, which never loads it, checks what came out."""

from harness.errors import MachineError
from harness.evidence import Build, Card, Evidence, Failure, Knobs, ShapeResult
from harness.jobs import Called, Calls, Case, Job, Tray, source_hash
from harness.machine import scratch_folder
from harness.sandbox import Mode, Outcome, Result, alone, keeps_processes, run_child
from harness.survey import check_room

REFEREE_TIMEOUT = 600.0
KERNELS_FAULTS = ("wrong_output", "too_fast", "tampering")
"""What the referee can find. Any other failure in its process is not the kernel's."""
INTERPRETERS_PACE = (
    " under Triton's interpreter\nIt is slow, and runs one program at a time. A kernel that makes many small"
    " steps, or waits for a later program, may be right and yet not finish there."
)


def interpret(job: Job, build: Build) -> Evidence:
    """Verify on the small shapes under Triton's interpreter. There are no times."""
    if not job.outline.small_shapes:
        message = "no shape is small enough for Triton's interpreter: give the target CHECK_SHAPES"
        return job.evidence(build, Failure(kind="unsupported", message=message))
    cases = [Case(shape=shape) for shape in job.outline.small_shapes + job.hidden_shapes]
    outcome = call_and_check(job, _with_variations(job, cases), on_gpu=False)
    if (failure := outcome.failure) and failure.kind == "timeout":
        failure = failure.model_copy(update={"message": failure.message + INTERPRETERS_PACE})
    return job.evidence(build, failure, outcome.results)


def measure(job: Job, build: Build, card: Card, tuned: dict[str, Knobs]) -> Evidence:
    """Verify on the GPU at every shape, and time the timed ones with their knobs from `tuned`."""
    cases = _with_variations(job, job.check_cases(tuned)) + job.varied_cases(job.timed_cases(tuned))
    outcome = call_and_check(job, cases, on_gpu=True)
    results = [r for r in outcome.results if r.timing or r.variation or r.shape not in job.outline.shapes]
    return job.evidence(build, outcome.failure, results, card)


def run_timed(
    task: str, arguments: tuple[object, ...], result: type[Result], timeout: float, mode: Mode = "gpu"
) -> Outcome[Result]:
    """Run a task in CUDA graphs or, if it cannot be captured, again without.

    A failed capture spoils the process for further work, hence the second one.
    """
    outcome = run_child(mode, task, (*arguments, True), result, timeout, role="kernel")
    if outcome.failure and outcome.failure.kind == "unsupported":
        return run_child(mode, task, (*arguments, False), result, timeout, role="kernel")
    return outcome


def call_and_check(
    job: Job, cases: list[Case], *, on_gpu: bool, in_graph: bool = True
) -> Outcome[ShapeResult]:
    """Outputs that are too many to hold at once come from several processes in turn."""
    results: list[ShapeResult] = []
    while cases:
        with scratch_folder() as folder:
            calls = Calls(job=job, cases=cases, outputs=folder, on_gpu=on_gpu)
            with alone(_mode(calls)):
                calls = _with_tray(calls)
                outcome = _judge(calls, in_graph)
                if calls.tray and outcome.failure and outcome.failure.kind == "resources":
                    # The tray may have taken the memory that the kernel lacked.
                    outcome = _judge(calls.model_copy(update={"tray": None}), in_graph)
        if on_gpu:
            check_room(outcome.failure)
        results += outcome.results
        if outcome.failure:
            return Outcome(results, outcome.failure)
        cases = cases[len(calls.cases) :]
        if cases and cases[0].variation:
            cases = [cases[0].model_copy(update={"variation": ""}), *cases]
    return Outcome(results, None)


def _with_tray(calls: Calls) -> Calls:
    if keeps_processes(_mode(calls)):
        for tray in _ask_referee("lend_tray", calls, result=Tray).results:
            return calls.model_copy(update={"tray": tray, "cases": calls.cases[: tray.cases]})
    return calls


def _judge(calls: Calls, in_graph: bool) -> Outcome[ShapeResult]:
    task, timeout = "execute.make_calls", calls.job.timeout
    if in_graph and any(case.timed for case in calls.cases):
        called = run_timed(task, (calls,), Called, timeout, _mode(calls))
    else:
        called = run_child(_mode(calls), task, (calls,), Called, timeout, role="kernel")
    failure = called.failure or _falsehood(calls, called.results)
    if failure is None:
        return _ask_referee("check_calls", calls, called.results, result=ShapeResult)
    if calls.tray:
        _ask_referee("check_calls", calls, [], result=ShapeResult)  # It frees the tray.
    return Outcome([], failure)


def _falsehood(calls: Calls, called: list[Called]) -> Failure | None:
    enough = [len(c.samples) > 1 or not case.timed for case, c in zip(calls.cases, called, strict=False)]
    if len(called) == len(calls.cases) and all(enough):
        return None
    return Failure(kind="tampering", message="its process reported calls that were not made")


def _ask_referee(task: str, calls: Calls, *arguments: object, result: type[Result]) -> Outcome[Result]:
    outcome = run_child(
        _mode(calls),
        f"referee.{task}",
        (calls, *arguments),
        result,
        REFEREE_TIMEOUT,
        role="referee",
        subject=source_hash(calls.job.target.source),
    )
    if outcome.failure and outcome.failure.kind not in KERNELS_FAULTS:
        raise MachineError(f"the reference failed at {outcome.failure.where}: {outcome.failure.headline}")
    return outcome


def _mode(calls: Calls) -> Mode:
    return "gpu" if calls.on_gpu else "interpret"


def _with_variations(job: Job, cases: list[Case]) -> list[Case]:
    """They follow a plain call at the same shape, so that they come at its addresses."""
    at = next((index for index, case in enumerate(cases) if case.shape == job.outline.varied_shape), 0)
    return cases[:at] + job.varied_cases(cases[at : at + 1]) + cases[at + 1 :]
