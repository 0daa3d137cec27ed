"""Tasks: make the inputs again from their seed, and hold saved outputs against the reference."""

import gc
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache, partial
from itertools import accumulate

import torch
from torch import Tensor

from harness.child import floor
from harness.child.blame import Rejection
from harness.child.expectation import Expectation, Match, Usual
from harness.child.feed import Feed
from harness.child.handover import Handover, Lender, room
from harness.child.operation import Inputs, Operation
from harness.child.stand_in import stand_in
from harness.errors import InputError, MachineError
from harness.evidence import ShapeResult, Timing
from harness.jobs import Called, Calls, Case, Tray
from harness.target import Target

_lender = Lender()


def lend_tray(calls: Calls) -> Iterator[str | Tray]:
    """For as many of the cases as a third of the free memory holds, and at least two."""
    sizes = []
    for case in calls.cases:
        yield str(case)
        sizes.append(_output_bytes(_operation(calls), case.shape) * (3 if case.timed else 1))
    torch.cuda.empty_cache()
    most = torch.cuda.mem_get_info()[0] // 3
    count = max(2, bisect_right(list(accumulate(sizes)), most))
    if tray := _lender.lend(min(sum(sizes[:count]), most), count):
        yield tray


def check_calls(calls: Calls, called: list[Called]) -> Iterator[str | ShapeResult]:
    """A varied case has a result only if the reference is finite there."""
    if called and calls.tray and _lender.memory is None:
        raise MachineError("the referee's process was lost, and the kernel's outputs with it")
    with stand_in(calls.job.arch, calls.device):
        try:
            yield from _Referee(_operation(calls), calls).check(called)
        finally:
            _lender.free()
            gc.collect()
            torch.cuda.empty_cache()


def _operation(calls: Calls) -> Operation:
    return _load_target(calls.job.target.name, calls.job.target.source, calls.device)


@cache
def _load_target(name: str, source: str, device: str) -> Operation:
    return Operation(Target(name=name, source=source), device)


@cache
def _output_bytes(operation: Operation, shape: str) -> int:
    return sum(map(room, operation.expected(operation.inputs(shape, seed=0))))


class _Referee:
    def __init__(self, operation: Operation, calls: Calls) -> None:
        self.operation, self.calls, self.handover = operation, calls, Handover(calls, _lender.memory)
        self.usual_error = 0.0
        self.latest: dict[tuple[str, str], Expectation] = {}

    def check(self, called: list[Called]) -> Iterator[str | ShapeResult]:
        for index, case in enumerate(self.calls.cases[: len(called)]):
            yield str(case)
            if (match := self.first_call(index, case)) is None:
                continue
            result = ShapeResult(shape=case.shape, knobs=case.knobs, variation=case.variation, **vars(match))
            if case.timed:
                yield f"{case}, in the timed calls"
                result = self.timed_calls(index, result, called[index])
            yield result

    def first_call(self, index: int, case: Case) -> Match | None:
        if not case.variation:
            expectation, actual = self._expect(case), self.handover.take(index, "first")
            match = expectation.match(actual)
            self.usual_error = max(self.usual_error, expectation.relative_error(actual))
            return match
        try:
            expectation = self._expect(case)
        except InputError:
            return None
        usual = self._usual(case.shape)
        if any(map(_is_spoilt, expectation.outputs)):
            return None
        return expectation.match(self.handover.take(index, "first"), usual)

    def timed_calls(self, index: int, result: ShapeResult, called: Called) -> ShapeResult:
        """The fastest call is among those checked, so no time is reported that a right call did not meet."""
        feed, samples = Feed(self.operation, self.calls.job, result.shape), called.samples

        def inputs(number: int) -> Inputs:
            values = {n: x.clone() if torch.is_tensor(x) else x for n, x in feed.values(number).items()}
            return self.operation.inputs(result.shape, self.calls.job.seed) | values

        error, usual = result.error, self._usual(result.shape) if feed.jittered else None
        for call, number in (("fastest", samples.index(min(samples))), ("last", len(samples) - 1)):
            expectation = Expectation(self.operation, partial(inputs, number))
            error = max(error, expectation.match(self.handover.take(index, call), usual).error)
        timing, ceilings = Timing.of(samples, called.method, called.wall_us), floor.ceilings()
        work = self.operation.least_work(inputs(0))
        least = ceilings.impossible_us(*work or (sum(output.nbytes for output in expectation.outputs), 0))
        if timing.median_us < least:
            problem = f"it took {timing.median_us:.1f} us, and this card needs at least {least:.1f}"
            raise Rejection(
                "too_fast", f"{problem}: work was skipped, or the target's least_work is too high"
            )
        if work:
            floor_us = ceilings.floor_us(*work)
            bound = "memory" if floor_us == ceilings.floor_us(work[0], 0) else "compute"
            result = result.model_copy(update={"floor_us": floor_us, "bound": bound})
        return result.model_copy(update={"error": error, "timing": timing})

    def _expect(self, case: Case) -> Expectation:
        """Cases that differ only in their knobs come together, and share one."""
        if (key := (case.shape, case.variation)) not in self.latest:
            self.latest = {
                key: Expectation(self.operation, partial(self.operation.draw, case, self.calls.job.seed))
            }
        return self.latest[key]

    def _usual(self, shape: str) -> Usual:
        return Usual(cache(partial(self._expect, Case(shape=shape))), self.usual_error)


def _is_spoilt(output: Tensor) -> bool:
    """Minus infinity is no overflow: masks and logarithms give it."""
    return (
        output.is_floating_point()
        and output.itemsize > 1
        and bool((output.isnan() | output.isposinf()).any())
    )
