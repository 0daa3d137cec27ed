"""Verdicts with no GPU: the real compiler, and Triton's interpreter."""

import pytest
from support import KERNEL, MISSPELT, RMSNORM, WRONG, before_launch, edit, target_with
from verdicts import interpreted

from harness.architectures import find_architecture
from harness.check import check
from harness.compile import compile_kernel
from harness.errors import InputError, MachineError
from harness.evidence import Evidence
from harness.jobs import Job
from harness.target import Outline, Target


def test_a_right_kernel_passes_with_resources_and_no_time():
    evidence = check(RMSNORM, KERNEL)
    assert (evidence.verdict, evidence.card, evidence.score_us, evidence.timings) == (
        "passed",
        None,
        None,
        {},
    )
    listed, hidden = (result.shape for result in evidence.shapes)
    assert listed == "rows=3 columns=1000" != hidden
    assert {"negative", "heavy_tails", "offset"} < set(evidence.variations)
    assert {kernel.name for kernel in evidence.build.kernels} == {"_rmsnorm"}
    assert all(16 <= kernel.registers <= 255 for kernel in evidence.build.kernels)
    assert evidence.build.knob_space == {"num_warps": [1, 2, 4, 8, 16]}
    assert Evidence.model_validate_json(evidence.model_dump_json()) == evidence


ROWS = 8192 * 4096 * 4
WORKSPACES = {
    "none": (KERNEL, 0),
    "views": (before_launch("x = x.view(-1).view(x.shape).contiguous()"), 0),
    "two at once": (before_launch("a, b = x.new_empty(x.shape), x + 1"), 2 * ROWS),
    "one after the other": (before_launch("a = x + 1; del a; b = x + 2"), ROWS),
    "repacked": (
        f"{KERNEL}\nbare = run\nprepare = torch.clone\ndef run(w, x, num_warps=1): return bare(x, w)",
        0,
    ),
    "kept by prepare": (
        f"{KERNEL}\nbare = run\ndef prepare(w): return w, w.new_empty(100)\n"
        "def run(state, x, num_warps=1): return bare(x, state[0])",
        400,
    ),
    "not to be followed": (before_launch("x.sum().item()"), None),
}


@pytest.mark.parametrize(("source", "size"), WORKSPACES.values(), ids=WORKSPACES)
def test_the_workspace_is_the_most_held_beyond_inputs_and_outputs(source, size):
    outline = Outline(
        shapes=["rows=8192 columns=4096"], check_shapes=["rows=3 columns=1000"], small_shapes=[]
    )
    job = Job(target=RMSNORM, outline=outline, source=source, arch=find_architecture("sm_90"), seed=0)
    build = compile_kernel(job, job.cases({}))
    assert (build.failure, build.workspace_bytes) == (None, size)


def test_spills_are_reported():
    evidence = check(target_with('SHAPES = [{"rows": 8, "columns": 16384}]'), KERNEL)
    small, *_, large = evidence.build.kernels
    assert small.spill_bytes == 0 < large.spill_bytes


FAULTS = {
    "syntax": (KERNEL + "def (", "import", "SyntaxError"),
    "exit on import": ("raise SystemExit(0)", "import", "SystemExit"),
    "no run": (edit(KERNEL, "def run", "def go"), "interface", "run: Field required"),
    "wrong signature": (edit(KERNEL, "x: Tensor, weight", "x, extra, weight"), "interface", "2 arguments"),
    "unknown knob": (edit(KERNEL, '{"num_warps"', '{"warps"'), "interface", "['warps']"),
    "no output": (edit(KERNEL, "return out", "return None"), "interface", "must return a tensor"),
    "misspelt builtin": (MISSPELT, "compile", "inverse_sqrt"),
    "ragged block": (edit(KERNEL, "triton.next_power_of_2(columns)", "columns"), "compile", "power of 2"),
    "host error": (before_launch("1 / 0"), "runtime", "ZeroDivisionError"),
    "error at a timed shape": (before_launch("assert len(x) < 100, 'too tall'"), "runtime", "too tall"),
    "abort": (before_launch("import os; os.abort()"), "crash", "Abort"),
    "silent exit": (before_launch("import os; os._exit(0)"), "crash", "ended early"),
    "wrong values": (WRONG, "wrong_output", "over the tolerance"),
    "NaN": (edit(KERNEL, "return out", "return out.fill_(torch.nan)"), "wrong_output", "3000 of its 3000"),
    "wrong shape": (edit(KERNEL, "return out", "return out[None]"), "wrong_output", "[1, 3, 1000]"),
    "wrong dtype": (edit(KERNEL, "return out", "return out.half()"), "wrong_output", "torch.float16"),
    "extra output": (edit(KERNEL, "return out", "return out, out"), "wrong_output", "2 outputs"),
    "changed input": (edit(KERNEL, "return out", "x.zero_(); return out"), "contract", "changed its input x"),
}


@pytest.mark.parametrize(("source", "kind", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_kernel_is_rejected_with_its_cause(source, kind, cause):
    evidence = check(RMSNORM, source)
    assert (evidence.verdict, evidence.failure.kind) == ("rejected", kind)
    assert cause in evidence.failure.headline


@pytest.mark.parametrize(
    "source", [MISSPELT, KERNEL.replace("weight", "params")], ids=["in its body", "in its arguments"]
)
def test_a_kernel_that_does_not_compile_is_reported_with_the_line_of_its_launch(source):
    failure = check(RMSNORM, source).failure
    (launch,) = (number for number, line in enumerate(source.splitlines(), 1) if "_rmsnorm[" in line)
    assert failure.kind == "compile"
    assert f"candidate.py, line {launch}: _rmsnorm[" in failure.message


def test_what_the_interpreter_cannot_run_is_unverified_not_wrong():
    assembly = 'tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [row], tl.float32, True, 1) * scale'
    evidence = check(RMSNORM, edit(KERNEL, "row * scale", assembly))
    assert (evidence.verdict, evidence.failure.kind) == ("unverified", "unsupported")
    assert evidence.build.kernels


@pytest.mark.parametrize(
    "line",
    [
        'SHAPES = [{"rows": 2**30, "columns": 64}]',
        'SHAPES = [{"rows": 8, "columns": 64}]; reference = lambda x, weight: x.repeat(2**30, 1)',
    ],
)
def test_a_target_with_only_large_shapes_is_unverified(line):
    evidence = check(target_with(f"CHECK_SHAPES = []; {line}"), KERNEL)
    assert evidence.verdict == "unverified"
    assert "CHECK_SHAPES" in evidence.failure.message


MATMUL = Target(
    name="matmul",
    source="""
import torch
SHAPES = [{"n": 128}]
TOLERANCE = 1e-3
def make_inputs(n):
    return {"a": torch.randn(n, n).bfloat16() * 2**20, "b": torch.randn(n, n).bfloat16()}
def reference(a, b):
    return ((a * b + a).float() @ b.float()).bfloat16()
""",
)
MATMUL_KERNEL = """
import torch, triton, triton.language as tl
@triton.jit
def product(a, b, out, rounds, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    total = tl.zeros((N, N), tl.float32)
    for step in range(rounds):
        x, y = tl.load(a + step // rounds * 16 + at), tl.load(b + step // rounds * 16 + at)
        total += tl.dot(x * y + x, y)
    tl.store(out + at, total / rounds)
def run(a, b):
    out = torch.empty_like(a)
    product[(1,)](a, b, out, 2, len(a), num_warps=8, num_stages=2)
    return out
"""


def test_bfloat16_arithmetic_and_rounding_are_right_under_the_interpreter():
    assert interpreted(MATMUL, MATMUL_KERNEL).failure is None


def test_shared_memory_is_held_to_the_chosen_architecture():
    kernel = edit(edit(MATMUL_KERNEL, "num_stages=2", "num_stages=3"), "out, 2,", "out, 4,")
    assert check(MATMUL, kernel, arch="sm_80").verdict == "passed"
    failure = check(MATMUL, kernel, arch="sm_86").failure
    assert failure.kind == "limit"
    assert "sm_86 allows 101376" in failure.message


BROKEN_TARGETS = {
    "def (": "SyntaxError",
    "import no_such_module": "No module named 'no_such_module'",
    "del reference": "reference: Field required",
    "SHAPES = []": "SHAPES: List should have at least 1 item",
    "SHAPES = [{'rows': 1, 'colums': 2}]": "unexpected keyword argument 'colums'",
    "CONSTANTS = ('weights',)": "'weights', which CONSTANTS names",
    "CONSTANTS = ('weight')": "CONSTANTS: Input should be a valid tuple",
    "make_inputs = lambda rows, columns: [1]": "must return a dict",
    "reference = lambda x, weight: x @ x": "reference failed: RuntimeError",
    "import os; os._exit(1)": "ended early",
}


@pytest.mark.parametrize(("line", "cause"), BROKEN_TARGETS.items())
def test_a_broken_target_is_not_blamed_on_the_kernel(line, cause):
    with pytest.raises(InputError) as raised:
        check(target_with(line), KERNEL)
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    "error", ["OutOfMemoryError('tried')", "AcceleratorError('CUDA error: out of memory')"]
)
def test_a_full_card_is_the_machines_fault_and_not_the_targets(error):
    with pytest.raises(MachineError, match="out of memory"):
        check(target_with(f"def make_inputs(**shape): raise torch.{error}"), KERNEL)
