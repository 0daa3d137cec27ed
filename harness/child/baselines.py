"""Task: time the target's reference, or a library that the target names."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from harness.child.blame import blame_kernel
from harness.child.compare import as_outputs
from harness.child.expectation import Expectation
from harness.child.operation import Inputs, Operation
from harness.child.timing import CALLS, Replay
from harness.evidence import Baseline
from harness.target import Target

FEWEST_CALLS = 3
SLOW_US = 10_000
"""A reference slower than this is an oracle, not a rival, and is not worth many calls."""


def time_reference(target: Target, name: str, seed: int, in_graph: bool) -> Iterator[str | Baseline]:
    operation = Operation(target, "cuda")
    function = _function(operation, name)

    def call(inputs: Inputs) -> list[torch.Tensor]:
        return as_outputs(function(**inputs))

    timings = {}
    for shape in operation.shapes:
        yield shape
        torch.compiler.reset()  # Each shape gets code of its own, as it does from a tuned kernel.
        inputs = operation.timing_inputs(shape, seed)
        with blame_kernel(), torch.device("cuda"), torch.no_grad():
            outputs = call(inputs)
            if name in operation.definition.BASELINES:
                Expectation(operation, partial(operation.timing_inputs, shape, seed)).match(outputs)
            replay = Replay(partial(call, inputs), in_graph)
            glance = replay.time(FEWEST_CALLS)
            timings[shape] = glance if glance.median_us > SLOW_US else replay.time(CALLS, under_load=True)
    yield Baseline(name=name, timings=timings)


def _function(operation: Operation, name: str) -> Callable[..., object]:
    if load := operation.definition.BASELINES.get(name):
        with blame_kernel("import"):
            return load()
    reference = operation.definition.reference
    return torch.compile(reference) if name == "torch.compile" else reference
