"""Small operations and kernels to vary, and verdicts on them that skip the compiler."""

import pytest
from support import edit
from triton.runtime.interpreter import InterpreterBuilder

from harness.evidence import Build
from harness.jobs import Job
from harness.survey import choose_architecture, outline_target
from harness.target import Target
from harness.verify import call_and_check, interpret, measure

ELEMENTWISE = """
import torch, triton, triton.language as tl
@triton.jit
def each(a, b, out, n, BLOCK: tl.constexpr = 2048):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, w = tl.load(a + at, at < n, 0), tl.load(b + at, at < n, 0)
    tl.store(out + at, x * w, at < n)
@triton.jit
def copy(a, out, n, BLOCK: tl.constexpr = 2048):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(a + at, at < n), at < n)
def product(x, w):
    out = torch.empty_like(x)
    each[(triton.cdiv(len(x), 2048),)](x, w, out, len(x))
    return out
def copied(x):
    out = torch.empty_like(x)
    copy[(triton.cdiv(len(x), 2048),)](x, out, len(x))
    return out
def run(x, w):
    return product(x, w)
"""

CUSTOM_OPERATOR = """
@torch.library.custom_op("mine::operator", mutates_args=())
def operator(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    return product(x, w)
"""

SIMULATED_GPU = """
import time
from harness.child import floor, timing
class Event:
    def __init__(self, enable_timing): pass
    def record(self): self.at = time.perf_counter()
    def synchronize(self): pass
    def elapsed_time(self, end): return 1e3 * (end.at - self.at)
torch.cuda.Event = Event
timing.evict = timing.queue_backlog = lambda: None
floor.ceilings = lambda: floor.Ceilings(bytes_per_us=1000, operations_per_us=1000, cache_bytes=0)
"""
"""Added to a target, it lets the timed calls be made under the interpreter, by the host's clock."""


def target(reference="x * w", x="torch.randn(n)", w="torch.randn(n)", extra=""):
    source = f"""
import torch
SHAPES, CHECK_SHAPES = [{{"n": 2048}}], [{{"n": 1001}}]
def make_inputs(n): return {{"x": {x}, "w": {w}}}
def reference(x, w): return {reference}
{extra}
"""
    return Target(name="small", source=source)


def computing(expression):
    """The kernel, with something else in the place of `x * w`."""
    return edit(ELEMENTWISE, "x * w, at < n", f"{expression}, at < n")


def running(*lines, above=""):
    """The kernel, with another body for `run`."""
    body = "\n    ".join(lines)
    return f"{ELEMENTWISE}\n{above}\ndef run(x, w):\n    {body}\n"


def job(target, source, card=None, **options):
    arch = choose_architecture(None, card)
    outline = outline_target(target, arch, card, 60)
    return Job(target=target, outline=outline, source=source, arch=arch, seed=20261225, **options)


def interpretable(source):
    if "dot_scaled" in source and not hasattr(InterpreterBuilder, "create_dot_scaled"):
        pytest.skip("this Triton's interpreter lacks tl.dot_scaled")
    return source


def interpreted(target, source, **options):
    return interpret(job(target, source, **options), Build())


def measured(card, target, source):
    return measure(job(target, source, card), Build(), card, {})


def timed_in_simulation(source, extra=""):
    made = job(target(extra=SIMULATED_GPU + extra), source)
    return call_and_check(made, made.timed_cases({}), on_gpu=False)
