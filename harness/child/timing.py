"""Timing calls, one at a time, from a cold L2."""

import ctypes
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch

from harness.child.blame import Rejection, describe, is_out_of_memory
from harness.child.layout import distinct
from harness.evidence import Method, Timing

CALLS = 30
HEAD_START_CYCLES = 500_000
"""The card idles this long, so that it does not reach a call before the host has enqueued it."""
BACKLOG = 32
"""Empty launches that wait behind a timed call. From about 16 on, they add a steady 0.5 us to it."""


class Replay:
    """A call that has been warmed up, ready to repeat: as a CUDA graph, or as it is."""

    def __init__(
        self,
        call: Callable[[], list[torch.Tensor]],
        in_graph: bool,
        watch: AbstractContextManager[object] | None = None,
    ) -> None:
        """`watch` is entered around the capture."""
        self.call = call
        self.outputs: list[torch.Tensor] = []
        self.graph = self._capture(watch or nullcontext()) if in_graph else None
        self.method: Method = "cuda_graph" if in_graph else "cuda_events"

    def _capture(self, watch: AbstractContextManager[object]) -> torch.cuda.CUDAGraph:
        torch.cuda.synchronize()
        try:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(_capture_stream()):
                graph.capture_begin()
                with watch:
                    self.outputs = self.call()
                graph.capture_end()
        except Rejection:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise Rejection("resources", describe(error)) from error
            raise Rejection(
                "unsupported", f"it cannot be captured in a CUDA graph: {describe(error)}"
            ) from error
        return graph

    def poison_outputs(self) -> None:
        """So that a value which the next call does not write cannot pass."""
        for output in self.outputs:
            distinct(output).fill_(torch.nan if output.is_floating_point() else 111)

    def once(self) -> float:
        """A graph holds all of its streams. A bare call is fenced, so that none of them escapes."""
        if self.graph:
            return span_us(self.graph.replay)
        return span_us(lambda: setattr(self, "outputs", self.call()), fence=torch.cuda.synchronize)

    def load_card(self) -> None:
        """Keeps it drawing power while the host readies the next call. Bare calls idle in service too."""
        if self.graph:
            self.graph.replay()

    def time(self, calls: int = CALLS, under_load: bool = False) -> Timing:
        samples = []
        for _ in range(calls):
            if under_load:
                self.load_card()
            samples.append(self.once())
        return Timing.of(samples, self.method)

    def wall_us(self, calls: int = 3) -> float:
        """The least that a direct call takes on the host's clock, host code and launches included."""
        spans = []
        for _ in range(calls):
            torch.cuda.synchronize()
            began = time.perf_counter()
            self.call()
            torch.cuda.synchronize()
            spans.append(time.perf_counter() - began)
        return 1e6 * min(spans)


def span_us(work: Callable[[], object], fence: Callable[[], object] = lambda: None) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    evict()
    fence()
    start.record()
    work()
    fence()
    end.record()
    queue_backlog()
    end.synchronize()
    return 1e3 * float(start.elapsed_time(end))


def evict() -> None:
    """By a read, so that L2 holds no dirty lines to write back. Lines set to persist are released first."""
    evictor = _evictor()
    torch.cuda.synchronize()  # A release that has to queue adds an unsteady 1 to 2 us to the next graph.
    cuda_driver().cuCtxResetPersistingL2Cache()
    torch.cuda._sleep(HEAD_START_CYCLES)
    evictor.sum()


def queue_backlog() -> None:
    """A call takes longer when work is queued behind it, as it is in service."""
    for _ in range(BACKLOG):
        torch.cuda._sleep(0)


def l2_bytes() -> int:
    return int(torch.cuda.get_device_properties().L2_cache_size)


@cache
def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _evictor() -> torch.Tensor:
    return torch.ones(max(2**28, 4 * l2_bytes()) // 4, device="cuda")


@cache
def _capture_stream() -> torch.cuda.Stream:
    """A blocking one, unlike torch's. A launch on the default stream then fails the capture, not slips by."""
    handle = ctypes.c_void_p()
    if status := cuda_driver().cuStreamCreate(ctypes.byref(handle), 0):
        raise RuntimeError(f"cuStreamCreate gave error {status}")
    return torch.cuda.ExternalStream(handle.value or 0)
