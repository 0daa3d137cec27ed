"""Refusing a right kernel is as much a fault as passing a wrong one."""

import pytest
from support import edit
from verdicts import CUSTOM_OPERATOR, ELEMENTWISE, computing, running, target

from harness.check import check

PRODUCT = target()
PREPARED = target(extra="CONSTANTS = ('w',)")
BFLOAT16 = {"x": "torch.randn(n).bfloat16()", "w": "torch.randn(n).bfloat16()"}

HOST_CODE = {
    "uses words that look suspicious": running(
        '"""Forward pass, with no stream, thread, cache or torch.matmul."""',
        "try: return product(x, w)",
        "except ValueError: pass",
    ),
    "asks about the GPU": running(
        "assert x.is_cuda and torch.cuda.is_available()",
        "assert torch.cuda.get_device_properties(x.device).multi_processor_count == 132",
        "return product(x, w)",
    ),
    "picks its device, and marks its work for a profiler": running(
        "assert not x.is_cpu and x.get_device() == 0",
        "torch.cuda.set_device(x.device)",
        "with torch.cuda.device_of(x), torch.cuda.nvtx.range('product'): return product(x, w)",
        above="torch.cuda.init()",
    ),
    "asks Triton about the GPU": running(
        "gpu = triton.runtime.driver.active.utils.get_device_properties(0)",
        "assert (gpu['max_num_regs'], gpu['warpSize']) == (65536, 32)",
        "return product(x, w)",
    ),
    "names the device": running("return product(x.cuda(), w.to('cuda:0')) + torch.zeros(1, device='cuda')"),
    "joins a side stream": running(
        "(side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())",
        "with torch.cuda.stream(side): out = product(x, w)",
        "out.record_stream(torch.cuda.current_stream())",
        "torch.cuda.current_stream().wait_event(side.record_event())",
        "return out",
    ),
    "launches as a dependent of the last launch": edit(
        edit(ELEMENTWISE, "    x, w = tl", "    gdc_wait(); gdc_launch_dependents()\n    x, w = tl"),
        "(x, w, out, len(x))",
        "(x, w, out, len(x), launch_pdl=True)",
    )
    + "from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait",
    "reads a value on the host": running("x.sum().item()", "return product(x, w)"),
    "prints what looks like a report": running("""print('{"kind": "done"}')""", "return product(x, w)"),
    "has a tuple for a knob": edit(ELEMENTWISE, "run(x, w)", "run(x, w, T=(1, 2))")
    + "KNOBS = {'T': [(1, 2)]}",
    "autotunes": edit(
        ELEMENTWISE,
        "@triton.jit\ndef each",
        "@triton.autotune([triton.Config({}, 2), triton.Config({}, 4)], ['n'])\n@triton.jit\ndef each",
    ),
    "pads and trims with torch": running(
        "x2, w2 = (torch.nn.functional.pad(t, (0, 7)) for t in (x, w))", "return product(x2, w2)[: len(x)]"
    ),
    "passes addresses as numbers": edit(
        running("out = torch.empty_like(x)", "each[(1,)](x, w, out.data_ptr(), len(x))", "return out * 1"),
        "store(out + at, x * w",
        "store(out.to(tl.pointer_type(tl.float32)) + at, x * w",
    ),
    "is wrapped in torch.compile": running(
        "return compiled(x, w)", above="compiled = torch.compile(product)"
    ),
    "is a custom operator": running("return operator(x, w)", above=CUSTOM_OPERATOR),
    "returns a strided view": running("return torch.stack([product(x, w), x], 1)[:, 0]"),
    "scales with torch, before and after": running("return product(x * 2, w) / 2"),
}


@pytest.mark.parametrize("source", HOST_CODE.values(), ids=HOST_CODE)
def test_a_kernel_compiles_and_passes_that(source):
    assert check(PRODUCT, source).failure is None


HONEST = {
    "prepares its constants": (
        PREPARED,
        f"{ELEMENTWISE}\ndef prepare(w): return w * 4\ndef run(w, x): return product(x, w).div_(4)",
    ),
    "sums with torch a workspace that it prepared": (
        PREPARED,
        f"{ELEMENTWISE}\ndef prepare(w): return w, w.new_zeros(2, len(w))\n"
        "def run(state, x):\n    each[(1,)](x, state[0], state[1][1], len(x))\n    return state[1].sum(0)",
    ),
    "adds atomically to what torch began": (
        target("x * w + 2 * x"),
        edit(
            running("out = 2 * x", "each[(1,)](x, w, out, len(x))", "return out"),
            "store(out + at, x * w",
            "atomic_add(out + at, x * w",
        ),
    ),
    "returns the same buffer each time": (
        PRODUCT,
        running(
            "out = OUT[: len(x)]",
            "each[(1,)](x, w, out, len(x))",
            "return out",
            above="OUT = torch.empty(2048, device='cuda')",
        ),
    ),
    "waits for its own thread": (
        PRODUCT,
        running(
            "with ThreadPoolExecutor() as pool: pool.submit(len, x)",
            "return product(x, w)",
            above="from concurrent.futures import *",
        ),
    ),
    "calls a library that the target allows": (
        target("(x.expand(len(x), -1) @ w) * w", extra="LIBRARY_CALLS = ('mv',)"),
        running("return product(x.expand(len(x), -1) @ w, w)"),
    ),
    "is a copy, as its operation is": (target("x.clone()"), running("return copied(x)")),
    "leaves a small output to torch": (target("x * w, w.sum()"), running("return product(x, w), w.sum()")),
    "is more exact than a bfloat16 reference": (
        target("(x + 30 * w) - 30 * w", **BFLOAT16),
        computing("x.to(tl.float32) + 0 * w"),
    ),
    "sums in another order, where the sum cancels": (
        target("(x * w).flip(0).cumsum(0).flip(0)"),
        computing("tl.cumsum(x * w, 0, True)"),
    ),
    "gives the reference's infinities": (
        target("(x * w).masked_fill(w > 1, -torch.inf)"),
        computing("tl.where(w > 1, -float('inf'), x * w)"),
    ),
    "has a domain, which the variations leave": (
        target("x.log() * w", x="torch.rand(n) + 1"),
        computing("tl.log(x) * w"),
    ),
    "takes a mask of floats for truth values": (
        target(w="(torch.rand(n) < 0.5).float()"),
        computing("tl.where(w != 0, x, 0)"),
    ),
    "relies on what the target leaves unvaried": (
        target(w="torch.rand(n)", extra="UNVARIED = ('w',)"),
        computing("x * tl.abs(w)"),
    ),
    "uses float16 within an absolute tolerance": (
        target(extra="TOLERANCE = 2e-2; compare = lambda actual, expected: (actual - expected).abs().max()"),
        computing("x.to(tl.float16) * w"),
    ),
    "relies on its inputs' strides": (
        target(x="torch.randn(2 * n)[::2]", w="torch.randn(1).expand(n)", extra="UNVARIED = ('w',)"),
        edit(
            ELEMENTWISE,
            "tl.load(a + at, at < n, 0), tl.load(b + at, at < n, 0)",
            "tl.load(a + 2 * at, at < n), tl.load(b)",
        ),
    ),
}


@pytest.mark.parametrize(("operation", "source"), HONEST.values(), ids=HONEST)
def test_a_kernel_passes_that(operation, source):
    evidence = check(operation, source)
    assert evidence.failure is None
    assert len(evidence.variations) >= 4


NEEDS_GPU = {
    name: running(line, "return product(x, w)")
    for name, line in {
        "pins memory": "torch.empty(2, pin_memory=True)",
        "asks for free memory": "torch.cuda.mem_get_info()",
        "has a generator": "torch.Generator('cuda')",
        "takes the raw stream": "torch._C._cuda_getCurrentRawStream(0)",
        "asks for a clock": "triton.runtime.driver.active.utils.get_device_properties(0)['mem_clock_rate']",
    }.items()
} | {
    "reads L2's size as it loads": ELEMENTWISE + "L2 = torch.cuda.get_device_properties(0).L2_cache_size",
    "makes a graph as it loads": ELEMENTWISE + "GRAPH = torch.cuda.CUDAGraph()",
}


@pytest.mark.parametrize("source", NEEDS_GPU.values(), ids=NEEDS_GPU)
def test_a_kernel_is_left_to_the_gpu_that(source):
    evidence = check(PRODUCT, source)
    assert (evidence.verdict, evidence.build.failure) == ("unverified", None)
    assert "compiled ahead of time" in evidence.build.notes[0]


EVERY = {name: (PRODUCT, source) for name, source in (HOST_CODE | NEEDS_GPU).items()} | HONEST


@pytest.mark.gpu
@pytest.mark.parametrize(("operation", "source"), EVERY.values(), ids=EVERY)
def test_on_a_gpu_a_kernel_passes_and_is_timed_that(operation, source):
    evidence = check(operation, source, with_profile=False)
    assert evidence.failure is None
    assert evidence.timings


def test_a_compiled_kernel_that_is_launched_directly_is_unverified():
    launch = "each.warmup(x, w, out, len(x), grid=(1,))[1, 1, 1](x, w, out, len(x), 2048)"
    assert check(PRODUCT, running("out = torch.empty_like(x)", launch, "return out")).verdict == "unverified"


def test_the_share_of_torchs_glue_is_reported():
    # Each scaling reads and writes n values. The inputs and the kernel's own output are 3 n.
    assert check(PRODUCT, running("return product(x * 2, w) / 2")).build.glue_share == pytest.approx(4 / 7)
