"""Tasks: call a kernel under watch, and save what it returns for the referee."""

import math
import secrets
import threading
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from harness.child.blame import Rejection, blame_kernel
from harness.child.feed import Feed, refill
from harness.child.guard import Guard
from harness.child.handover import Handover, borrow
from harness.child.integrity import Seal
from harness.child.interpreter import repair_interpreter
from harness.child.kernel import Call, Kernel
from harness.child.layout import fits, like
from harness.child.ledger import Ledger, LibraryWatch
from harness.child.native import cannot_launch
from harness.child.operation import Inputs, Operation, reseed
from harness.child.stand_in import stand_in
from harness.child.timing import CALLS, Replay
from harness.jobs import Called, Calls, Case

BRIEF_US, MOVABLE_BYTES = 50, 2**26
"""Where its tensors lie can add 0.8 us to a call, so a brief one on small inputs is timed at many places."""
MOST_PLACES, MOST_HELD_BYTES = 100, 2**31
"""Each place keeps its memory, so that all of the next one's lies elsewhere."""


def make_calls(calls: Calls, in_graph: bool = False) -> Iterator[str | Called]:
    if calls.on_gpu:
        torch.cuda.init()  # It adds to torch.cuda, and must have done so when that is sealed.
    else:
        repair_interpreter()
    with stand_in(calls.job.arch, calls.device):
        operation = Operation(calls.job.target, calls.device)
        yield "import"
        caller = _Caller(operation, calls)
        for index, case in enumerate(calls.cases):
            yield str(case)
            called = caller.time(index, in_graph) if case.timed else caller.check(index)
            caller.seal.check()
            yield called
            torch.cuda.empty_cache()


class _Caller:
    def __init__(self, operation: Operation, calls: Calls) -> None:
        self.operation, self.calls, self.seal = operation, calls, Seal()
        self.handover = Handover(calls, borrow(calls.tray) if calls.tray else None)
        self.kernel = Kernel(calls.job.source, operation, None if calls.on_gpu else cannot_launch)
        self.seal.check()
        self.slots: Inputs = {}
        self.input_guards: dict[str, Guard] = {}

    def check(self, index: int) -> Called:
        """One call, among guard bands. Inputs that fit take the addresses of the last call's."""
        case, guard = self.calls.cases[index], Guard()
        for name, value in self._draw(case).items():
            reusable = name not in self.operation.definition.CONSTANTS and fits(self.slots.get(name), value)
            if not torch.is_tensor(value) or value.layout != torch.strided:
                self.slots[name] = value
            elif reusable and self.slots[name].untyped_storage().nbytes() == value.untyped_storage().nbytes():
                self.slots[name].untyped_storage().copy_(value.untyped_storage())
            else:
                self.input_guards[name] = Guard()
                self.slots[name] = self.input_guards[name].surround(value, f"its input {name}")
        ledger = Ledger(self.operation.definition.LIBRARY_CALLS)
        with blame_kernel():
            with guard, ledger:
                call = self.kernel.bind(self.kernel.prepare(self.slots, case.knobs), case.knobs)
            self._first_call(index, call, self.slots, guard, ledger)
        return Called()

    def time(self, index: int, in_graph: bool) -> Called:
        """A call on fresh inputs, then the timed ones. The fastest and the last of those are checked too."""
        case, definition = self.calls.cases[index], self.operation.definition
        self.slots, self.input_guards = {}, {}
        feed = Feed(self.operation, self.calls.job, case.shape)
        inputs, ledger = self._draw(case), Ledger(definition.LIBRARY_CALLS)
        movable = in_graph and _size(inputs.values()) <= MOVABLE_BYTES
        with blame_kernel():
            call = self._prepare_within_limit(inputs, case, ledger)
            self._first_call(index, call, inputs, Guard(), ledger)
            replays = [self._capture(call, inputs, feed, in_graph)]
        samples: list[float] = []
        limit = torch.cuda.memory_reserved() + MOST_HELD_BYTES
        for number in range(MOST_PLACES):
            if movable and samples and min(samples) < BRIEF_US and torch.cuda.memory_reserved() < limit:
                inputs = self._draw(case)
                with blame_kernel():
                    call = self.kernel.bind(self.kernel.prepare(inputs, case.knobs), case.knobs)
                    replays.append(self._capture(call, inputs, feed, in_graph))
            elif number >= CALLS:
                break
            replay, values = replays[-1], feed.values(number)
            with blame_kernel():
                replay.load_card()
                replay.poison_outputs()
                refill(inputs, values)
                if (took := replay.once()) < min(samples, default=math.inf):
                    fastest = [output.clone() for output in replay.outputs]
            samples.append(took)
        with blame_kernel():
            self.handover.put(fastest, index, "fastest")
            self.handover.put(replay.outputs, index, "last")
            with LibraryWatch(definition.LIBRARY_CALLS):  # Direct calls cannot be watched while timed.
                call(inputs)
            return Called(samples=samples, method=replay.method, wall_us=replay.wall_us())

    def _capture(self, call: Call, inputs: Inputs, feed: Feed, in_graph: bool) -> Replay:
        definition = self.operation.definition
        # What a graph cannot take in later, such as a scalar or another size, it must be captured with.
        refill(inputs, {n: like(x, x.clone()) if torch.is_tensor(x) else x for n, x in feed.base.items()})
        call(inputs)
        try:
            return Replay(lambda: call(inputs), in_graph, LibraryWatch(definition.LIBRARY_CALLS))
        except Rejection as rejection:
            if definition.REQUIRE_GRAPH and rejection.failure.kind == "unsupported":
                raise Rejection("contract", str(rejection)) from rejection
            raise

    def _draw(self, case: Case) -> Inputs:
        inputs = self.operation.draw(case, self.calls.job.seed)
        reseed(secrets.randbits(31))  # Or torch would tell the kernel what the seed was.
        return inputs

    def _prepare_within_limit(self, inputs: Inputs, case: Case, ledger: Ledger) -> Call:
        """Prepare the kernel, and drop the constants from `inputs` to see how much memory it holds on to."""
        constants, limit = self.kernel.constants, self.operation.definition.PREPARED_LIMIT
        size = _size(inputs[name] for name in constants)
        others = torch.cuda.memory_allocated() - size
        with ledger:
            state = self.kernel.prepare(inputs, case.knobs)
        inputs.update(dict.fromkeys(constants))
        held = torch.cuda.memory_allocated() - others
        if limit and size and held > limit * size:
            raise Rejection(
                "contract", f"prepare holds {held / size:.2f} times the constants' size, over {limit}"
            )
        return self.kernel.bind(state, case.knobs)

    def _first_call(self, index: int, call: Call, inputs: Inputs, guard: Guard, ledger: Ledger) -> None:
        given = {n: x for n, x in inputs.items() if torch.is_tensor(x) and n not in self.kernel.constants}
        before, threads = {name: _bytes(x) for name, x in given.items()}, set(threading.enumerate())
        ledger.begin(given.values())
        with guard, ledger:
            outputs = call(inputs)
        if any(thread not in threads for thread in threading.enumerate()):
            raise Rejection("contract", "run returned while a thread that it had started was still going")
        torch.cuda.synchronize()
        self.handover.put(outputs, index, "first")
        for each in (guard, *self.input_guards.values()):
            each.check()
        for name, original in before.items():
            if not _bytes(given[name]).equal(original):
                raise Rejection("contract", f"run changed its input {name}")
        if not self.calls.cases[index].variation:
            ledger.check_origin(outputs)


def _size(values: Iterable[object]) -> int:
    return sum(value.numel() * value.itemsize for value in values if torch.is_tensor(value))


def _bytes(tensor: Tensor) -> Tensor:
    """A copy of them."""
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
