"""The exported operator against its reference. With no GPU, install numpy and set TRITON_INTERPRET=1."""

import ctypes
import importlib
import json
import random
import re
import statistics
import sys
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .operators import Operator, listed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TIMING_SEED = 0
HEAD_START_CYCLES = 500_000
BACKLOG = 32
"""Empty launches that wait behind a timed call, as other work does in service."""
ROUNDS, PAUSE_SECONDS = 3, 0.1
"""Thirty brief calls can all fall in one dip of the clock, such as follows a heavy load."""
BRIEF_US, MOVABLE_BYTES = 50, 2**26
"""Where its tensors lie can add 0.8 us to a call, so a brief one on small inputs is timed at many places."""
MOST_HELD_BYTES = 2**31
"""Each place keeps its memory. Past this much, the calls that are left are made at the last place."""


class OperatorTest(unittest.TestCase):
    def setUp(self) -> None:
        self.operator: Operator = importlib.import_module(str(__package__))._operator
        self.description = self.operator.description
        self.function = getattr(getattr(torch.ops, self.description["namespace"]), self.operator.name)
        self.evidence = json.loads(Path(__file__).with_name("evidence.json").read_bytes())
        self.timings = {r["shape"]: r["timing"] for r in self.evidence["shapes"] if r["timing"]}
        self.shapes = {
            c["shape"]: c["listed"] for c in self.description["verified"] if c["listed"] is not None
        }
        self.first = next(iter(self.shapes))

    def test_the_kernel_is_right_at_each_verified_shape(self) -> None:
        shapes = [shape for shape in self.shapes if DEVICE == "cuda" or shape not in self.timings]
        if not shapes:
            self.skipTest("no shape is small enough for Triton's interpreter")
        for shape in shapes:
            inputs = self.kernel_inputs(shape)
            self.assert_right(shape, self.function(*inputs.values()), inputs)
            self.assert_right(shape, self.bound(inputs)(), inputs)

    def test_it_passes_opcheck(self) -> None:
        inputs = self.inputs(self.first)
        self.assertEqual(
            set(torch.library.opcheck(self.function, tuple(inputs.values())).values()), {"SUCCESS"}
        )

    def test_it_works_under_torch_compile(self) -> None:
        inputs = self.inputs(self.first)
        compiled = torch.compile(lambda *values: self.function(*values), fullgraph=True)
        self.assert_right(self.first, compiled(*inputs.values()), inputs)

    @unittest.skipIf(DEVICE == "cpu", "there is no GPU")
    def test_a_cuda_graph_computes_on_new_values(self) -> None:
        if any(timing["method"] != "cuda_graph" for timing in self.timings.values()):
            self.skipTest("this kernel cannot be captured")
        inputs = self.kernel_inputs(self.first)
        replay = _Replay(self.bound(inputs))
        for name, value in self.inputs(self.first, seed=1).items():
            if name not in self.operator.constants and isinstance(value, Tensor):
                if value.shape != inputs[name].shape:
                    self.skipTest("the sizes of its inputs depend on chance")
                inputs[name].copy_(value)
        self.assert_right(self.first, replay(), inputs)

    @unittest.skipIf(DEVICE == "cpu", "there is no GPU")
    def test_it_takes_the_logged_time_within_5_percent(self) -> None:
        if (self.evidence["card"] or {}).get("name") != torch.cuda.get_device_name():
            self.skipTest("it was not timed on this model of card")
        for shape, timing in self.timings.items():
            if shape not in self.description["retuned"]:
                in_graph = timing["method"] == "cuda_graph"
                calls = self.calls_to_time(shape, in_graph)
                medians = [_median_us(calls, under_load=in_graph) for _ in range(ROUNDS)]
                with self.subTest(shape, medians=medians):
                    self.assertAlmostEqual(statistics.median(medians) / timing["median_us"], 1, delta=0.05)

    def inputs(self, shape: str, seed: int | None = None) -> dict[str, Any]:
        seed = self.evidence["seed"] if seed is None else seed
        random.seed(seed)
        torch.manual_seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)
        target = self.operator.target
        with torch.device(DEVICE):
            sizes = [*target.SHAPES, *getattr(target, "CHECK_SHAPES", ())][self.shapes[shape]]
            try:
                return dict(target.make_inputs(**sizes))
            except (AssertionError, RuntimeError) as error:
                if DEVICE == "cpu" and re.search("CUDA|NVIDIA", str(error)):
                    self.skipTest("the target makes its inputs on a GPU")
                raise

    def kernel_inputs(self, shape: str, seed: int | None = None) -> dict[str, Any]:
        """So that the fallback cannot pass in the kernel's place."""
        if reason := self.operator.why_not_on(torch.device(DEVICE)):
            self.skipTest(reason)
        inputs = self.inputs(shape, seed)
        self.assertIsNone(self.operator.why_fallback(inputs))
        return inputs

    def bound(self, inputs: dict[str, Any]) -> Callable[[], Any]:
        layer = self.operator.prepare([inputs[name] for name in self.operator.constants])
        return lambda: layer(
            *(value for name, value in inputs.items() if name not in self.operator.constants)
        )

    def calls_to_time(self, shape: str, in_graph: bool) -> list[Callable[[], Any]]:
        """As many as were logged."""
        timing, inputs = self.timings[shape], self.kernel_inputs(shape, TIMING_SEED)
        size = sum(x.numel() * x.itemsize for x in inputs.values() if isinstance(x, Tensor))
        call, count = self.bound(inputs), int(timing["calls"])
        call()
        calls = [_Replay(call) if in_graph else call]
        if in_graph and timing["median_us"] < BRIEF_US and size <= MOVABLE_BYTES:
            limit = torch.cuda.memory_reserved() + MOST_HELD_BYTES
            while len(calls) < count and torch.cuda.memory_reserved() < limit:
                calls.append(_Replay(self.bound(self.inputs(shape, TIMING_SEED))))
        return calls + calls[-1:] * (count - len(calls))

    def assert_right(self, shape: str, returned: Any, inputs: dict[str, Any]) -> None:
        target, tolerance = self.operator.target, max(r["tolerance"] for r in self.evidence["shapes"])
        compare = getattr(target, "compare", importlib.import_module(".compare", __package__).row_error)
        copies = {name: x.clone() if isinstance(x, Tensor) else x for name, x in inputs.items()}
        with (
            torch.device(DEVICE),
            torch.no_grad(),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            expected = listed(target.reference(**copies))
        for actual, wanted in zip(listed(returned), expected, strict=True):
            self.assertEqual(actual.shape, wanted.shape, shape)
            self.assertLessEqual(float(compare(actual, wanted)), tolerance, shape)


class _Replay:
    def __init__(self, call: Callable[[], Any]) -> None:
        self.call = call  # It holds the inputs and the prepared weights, which the graph goes on reading.
        self.graph = torch.cuda.CUDAGraph()
        call()
        with torch.cuda.graph(self.graph):
            self.outputs = call()

    def __call__(self) -> Any:
        self.graph.replay()
        return self.outputs


def _median_us(calls: list[Callable[[], Any]], under_load: bool) -> float:
    """As it was logged: from a cold L2, and `under_load` with an untimed call before each."""
    time.sleep(PAUSE_SECONDS)
    evictor = torch.ones(max(2**26, torch.cuda.get_device_properties().L2_cache_size), device="cuda")
    driver = ctypes.CDLL("libcuda.so.1")
    spans = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in calls]
    for call, (start, end) in zip(calls, spans, strict=True):
        if under_load:
            call()
        torch.cuda.synchronize()
        driver.cuCtxResetPersistingL2Cache()
        torch.cuda._sleep(HEAD_START_CYCLES)
        evictor.sum()
        start.record()
        call()
        end.record()
        for _ in range(BACKLOG):
            torch.cuda._sleep(0)
        end.synchronize()
    return float(statistics.median(1e3 * start.elapsed_time(end) for start, end in spans))
