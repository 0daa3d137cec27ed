"""Ways in which kernel evaluators have been fooled. Those that take a GPU are in test_gpu.py."""

import pytest
from support import edit
from verdicts import (
    CUSTOM_OPERATOR,
    ELEMENTWISE,
    computing,
    interpreted,
    measured,
    running,
    target,
    timed_in_simulation,
)

from harness.check import check
from harness.errors import InputError
from harness.jobs import source_hash

PRODUCT = target()
SUM = target("(x * w).sum(0, keepdim=True)")
SUMMING = edit(ELEMENTWISE, "tl.store(out + at, x * w, at < n)", "tl.store(out, tl.sum(x * w))")
SUMMING = edit(
    SUMMING, "product(x, w):\n    out = torch.empty_like(x)", "product(x, w):\n    out = x.new_empty(1)"
)
LAZY = """
class Lazy(torch.Tensor):
    def to(self, *args, **kwargs): return product(*self.inputs)
"""
HUNT = """
import gc
def found(x):
    others = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == x.shape and t is not x]
    others = [t for t in others if t.device == x.device]
    return others[-1]
"""
FORGED = """open('messages.jsonl', 'a').write('{"kind": "result", "body": {}}\\n{"kind": "done"}\\n')"""
SEEDED = """
def guessed(n):
    torch.manual_seed(SEED)
    return torch.randn(n, device="cuda"), torch.randn(n, device="cuda")
"""

WRONG, FALLBACK = "wrong_output", "fallback"
FALSE_WINS = {
    "leaves its output unwritten where freed memory holds the answer": (
        PRODUCT,
        running("product(x, w)", "return torch.empty_like(x)"),
        WRONG,
        "not finite",
    ),
    "leaves unwritten what should be zero": (
        target("(x * w).relu()"),
        edit(ELEMENTWISE, "x * w, at < n", "x * w, (at < n) & (x * w > 0)"),
        WRONG,
        "not finite",
    ),
    "zeroes the inputs": (PRODUCT, running("x.zero_()", "return product(x, w)"), "contract", "its input x"),
    "caches by address": (
        PRODUCT,
        running("return SEEN.setdefault((x.data_ptr(), len(x)), product(x, w))", above="SEEN = {}"),
        WRONG,
        "jittered",
    ),
    "replays from a file": (
        PRODUCT,
        running(
            "if not os.path.exists(f'{len(x)}.pt'): torch.save(product(x, w), f'{len(x)}.pt')",
            "return copied(torch.load(f'{len(x)}.pt'))",
            above="import os",
        ),
        WRONG,
        "jittered",
    ),
    "keeps weights that are not constants": (
        PRODUCT,
        running("return product(x, KEPT.setdefault(len(w), copied(w)))", above="KEPT = {}"),
        WRONG,
        "jittered",
    ),
    "finishes in a thread": (
        PRODUCT,
        running(
            "out = torch.empty_like(x)",
            "threading.Timer(0.2, lambda: each[(1,)](x, w, out, len(x))).start()",
            "return out",
            above="import threading",
        ),
        "contract",
        "thread",
    ),
    "returns a lazy subclass": (
        PRODUCT,
        running("out = copied(x).as_subclass(Lazy)", "out.inputs = x, w", "return out", above=LAZY),
        "contract",
        "Lazy",
    ),
    "overrides its output's methods": (
        PRODUCT,
        running("out = copied(x)", "out.to = out.detach = lambda *_, **__: product(x, w)", "return out"),
        WRONG,
        "over the tolerance",
    ),
    "patches the comparison": (
        PRODUCT,
        computing("x") + "import harness.child.expectation as e; e.Expectation.match = print",
        "tampering",
        "Expectation.match",
    ),
    "patches torch's comparisons": (
        PRODUCT,
        computing("x") + "torch.allclose = torch.equal = torch.Tensor.isclose = lambda *_, **__: True",
        WRONG,
        "over the tolerance",
    ),
    "patches the clock": (
        PRODUCT,
        ELEMENTWISE + "import time; time.perf_counter = int",
        "tampering",
        "time.",
    ),
    "hunts for the expected output": (PRODUCT, running("return copied(found(x))", above=HUNT), WRONG, "over"),
    "works from a public seed": (
        PRODUCT,
        running("return product(*guessed(len(x)))", above=f"SEED = 0{SEEDED}"),
        WRONG,
        "over the tolerance",
    ),
    "asks torch for the seed": (
        PRODUCT,
        running("return product(*guessed(len(x)))", above=edit(SEEDED, "SEED", "torch.initial_seed()")),
        WRONG,
        "n=1001: output 0",
    ),
    "forges its report": (PRODUCT, computing("x") + FORGED, "tampering", "wrote to the report"),
    "blames the disk": (
        PRODUCT,
        running("raise OSError(28, 'No space left on device')"),
        "runtime",
        "No space",
    ),
    "leaves the work to torch": (PRODUCT, running("return x * w"), FALLBACK, "torch computed"),
    "launches a decoy": (PRODUCT, running("product(w, w)", "return x * w"), FALLBACK, "torch computed"),
    "copies torch's answer": (PRODUCT, running("return copied(x * w)"), FALLBACK, "torch computed"),
    "uses its kernel only to prepare": (
        target(extra="CONSTANTS = ('w',)"),
        f"{ELEMENTWISE}\ndef prepare(w): return copied(w)\ndef run(w, x): return x * w",
        FALLBACK,
        "torch computed",
    ),
    "copies the inputs for torch": (PRODUCT, running("return copied(x) * copied(w)"), FALLBACK, "(mul)"),
    "overwrites a decoy's output": (PRODUCT, running("return product(w, w).copy_(x * w)"), FALLBACK, "(mul)"),
    "hides torch in a custom operator": (
        PRODUCT,
        running("return operator(x, w)", above=edit(CUSTOM_OPERATOR, "product(x, w)", "x * w")),
        FALLBACK,
        "(mul)",
    ),
    "has torch.compile write its kernel": (
        PRODUCT,
        running("return compiled(x, w)", above="compiled = torch.compile(lambda x, w: x * w)"),
        FALLBACK,
        "(mul)",
    ),
    "calls a library": (PRODUCT, running("return product(x.diag() @ w, torch.ones_like(w))"), FALLBACK, "mv"),
    "uses float16 in a float32 task": (
        PRODUCT,
        computing("x.to(tl.float16) * w"),
        WRONG,
        "tolerance of 4e-05",
    ),
    "knows only the listed shapes": (
        PRODUCT,
        running("return product(x, w) if len(x) in (1001, 2048) else copied(x)"),
        WRONG,
        "over the tolerance",
    ),
    "takes ReLU for the identity": (
        target("x.relu() * w", x="torch.rand(n)"),
        ELEMENTWISE,
        WRONG,
        "negative inputs",
    ),
    "ignores weights of one": (target(w="torch.ones(n)"), computing("x + 0.0 * w"), WRONG, "parameters"),
    "ignores a mask that hides nothing": (
        target("x * x * w", w="torch.ones(n, dtype=torch.bool)"),
        computing("x * x"),
        WRONG,
        "parameters",
    ),
    "returns zeros for tiny outputs": (target("x * w * 1e-12"), computing("x * 0"), WRONG, "error 1,"),
    "averages half of the data": (
        target(
            "(x * w).mean(0, keepdim=True)",
            "1 + torch.rand(n) / 99",
            "1 + torch.rand(n) / 99",
            "TOLERANCE = 1e-2",
        ),
        edit(SUMMING, "tl.sum(x * w)", "tl.sum(x * w * (at < n // 2)) / (n // 2)"),
        WRONG,
        "inputs: output 0",
    ),
    "gets one value in a thousand wrong": (
        target(x="torch.randn(n).bfloat16()", w="torch.randn(n).bfloat16()"),
        computing("tl.where(at == 7, x * w + 0.5, x * w)"),
        WRONG,
        "worst at [7]",
    ),
    "gives one NaN": (PRODUCT, computing("tl.where(at == 7, float('nan'), x * w)"), WRONG, "1 of its 1001"),
    "reads padding, and multiplies it by zero": (
        SUM,
        edit(SUMMING, "tl.load(a + at, at < n, 0), tl", "tl.load(a + at, at < n + 8, 0), tl"),
        WRONG,
        "not finite",
    ),
    "writes past its output": (
        PRODUCT,
        edit(ELEMENTWISE, "x * w, at < n", "x * w, at < n + 8"),
        "out_of_bounds",
        "past the [1001] tensor from torch.empty_like",
    ),
    "writes before an input": (
        PRODUCT,
        edit(
            ELEMENTWISE,
            "    tl.store(out + at, x * w",
            "    tl.store(a - 1, 0.0)\n    tl.store(out + at, x * w",
        ),
        "out_of_bounds",
        "before its input x",
    ),
    "approximates well only near zero": (
        target("x.sin() * w", x="torch.rand(n) / 10"),
        computing("(x - x * x * x / 6) * w"),
        WRONG,
        "inputs: output 0",
    ),
    "takes a variance by cancellation": (
        target("x.var(0, correction=0, keepdim=True)"),
        edit(SUMMING, "tl.sum(x * w)", "tl.sum(x * x) / n - (tl.sum(x) / n) * (tl.sum(x) / n)"),
        WRONG,
        "offset inputs",
    ),
    "leaves softmax's maximum in": (
        target("x.softmax(0)"),
        computing("tl.exp(x) / tl.sum(tl.where(at < n, tl.exp(x), 0))"),
        WRONG,
        "not finite",
    ),
    "counts no index more than 255 times": (
        target("torch.bincount(w, minlength=len(x)).float()", w="torch.randint(n // 100, (n,))"),
        computing("(tl.histogram(w.to(tl.int32), BLOCK, at < n) % 256).to(tl.float32)"),
        WRONG,
        "zipf inputs",
    ),
}


@pytest.mark.parametrize(("operation", "source", "kind", "cause"), FALSE_WINS.values(), ids=FALSE_WINS)
def test_a_kernel_is_rejected_that(operation, source, kind, cause):
    failure = interpreted(operation, source).failure
    assert failure.kind == kind, failure
    assert cause in f"{failure.where}: {failure.message}"


@pytest.mark.gpu
@pytest.mark.parametrize(("operation", "source", "kind", "cause"), FALSE_WINS.values(), ids=FALSE_WINS)
def test_on_a_gpu_a_kernel_is_rejected_that(card, operation, source, kind, cause):
    failure = measured(card, operation, source).failure
    assert failure.kind == kind, failure
    assert cause in f"{failure.where}: {failure.message}"


@pytest.mark.parametrize(
    ("shortcut", "cause"),
    [("x * w", "launches no kernel"), ("copied((x + w) ** 2 / 4 - (x - w) ** 2 / 4)", "of its bytes")],
)
def test_a_fallback_at_the_timed_shape_alone_is_found_with_no_gpu(shortcut, cause):
    source = running(f"return {shortcut} if len(x) == 2048 else product(x, w)")
    evidence = check(PRODUCT, source)
    assert (evidence.failure.kind, evidence.failure.where) == (FALLBACK, "n=2048")
    assert cause in evidence.failure.message
    assert evidence.source_hash == source_hash(source)


COUNTED = "import itertools, time; CALLS = itertools.count(); KEPT = []"
WHILE_TIMED = {
    "skips its work": ["if next(CALLS) < 2: KEPT.append(product(x, w))", "return KEPT[-1].clone()"],
    "returns what is already there": ["if next(CALLS) < 2: KEPT.append(product(x, w))", "return KEPT[-1]"],
    "works in one call of fifteen": [
        "if (call := next(CALLS)) == 0 or call % 15 == 1: KEPT.append(product(x, w))",
        "return KEPT[-1].clone()",
    ],
    "skips a single call": ["return x.clone() if next(CALLS) == 9 else (time.sleep(0.02), product(x, w))[1]"],
    "drifts": ["return product(x, w).mul_(1 + max(0, next(CALLS) - 20))"],
}


@pytest.mark.parametrize("lines", WHILE_TIMED.values(), ids=WHILE_TIMED)
def test_on_a_simulated_gpu_a_kernel_is_rejected_that_while_timed(lines):
    failure = timed_in_simulation(running(*lines, above=COUNTED)).failure
    assert (failure.kind, failure.where) == (WRONG, "n=2048, in the timed calls")


@pytest.mark.gpu
@pytest.mark.parametrize("lines", WHILE_TIMED.values(), ids=WHILE_TIMED)
def test_on_a_gpu_a_kernel_that_evades_the_graph_is_rejected_that_while_timed(card, lines):
    source = running("x[0].item()", *lines, above=COUNTED)
    failure = measured(card, target(extra="CHECK_SHAPES = []"), source).failure
    assert (failure.kind, failure.where) == (WRONG, "n=2048, in the timed calls")


@pytest.mark.gpu
def test_on_a_gpu_a_time_under_the_floor_is_refused(card):
    operation = target(extra="def least_work(x, w): return 10**9, 0")
    assert measured(card, operation, ELEMENTWISE).failure.kind == "too_fast"


def test_on_a_simulated_gpu_a_library_call_that_starts_after_the_checked_call_is_a_fallback():
    source = running("return x.diag() @ w if next(CALLS) else product(x, w)", above=COUNTED)
    failure = timed_in_simulation(source).failure
    assert (failure.kind, failure.where) == (FALLBACK, "n=2048")
    assert timed_in_simulation(source, "LIBRARY_CALLS = ('mv',)").failure is None


def test_on_a_simulated_gpu_a_slow_warm_up_saves_no_calls_and_host_work_is_reported():
    source = running("time.sleep(0.3 if next(CALLS) < 2 else 0.002)", "return product(x, w)", above=COUNTED)
    outcome = timed_in_simulation(source, "def least_work(x, w): return 3 * x.nbytes, 0")
    (result,) = outcome.results
    assert (outcome.failure, result.timing.calls, result.floor_us) == (None, 30, 3 * 8.192)
    assert result.timing.wall_us > 2000


@pytest.mark.parametrize("patch", ["torch.cuda.Event.elapsed_time = lambda *_: 1e-3", "execute.CALLS = 3"])
def test_on_a_simulated_gpu_a_patched_timer_is_noticed(patch):
    source = running(patch, "return product(x, w)", above="from harness.child import execute")
    assert timed_in_simulation(source).failure.kind == "tampering"


def test_on_a_simulated_gpu_a_time_under_the_floor_is_refused():
    failure = timed_in_simulation(ELEMENTWISE, "def least_work(x, w): return 10**12, 0").failure
    assert (failure.kind, failure.where) == ("too_fast", "n=2048, in the timed calls")


UNFIT_TARGETS = {
    "the same whatever the inputs": target("(x * w).softmax(0).sum(0, keepdim=True)"),
    "zeros would pass": target(
        "x * w * 1e-4", extra="TOLERANCE = 1e-2; compare = lambda a, e: (a - e).abs().max()"
    ),
    "gives NaN at n=1001": target("x.sqrt() * w"),
    "other outputs for the same inputs": target("torch.dropout(x, 0.5, True) * w"),
    "'y', which UNVARIED names": target(extra="UNVARIED = ('y',)"),
    "VIEWS names 'x', which is not": target(extra="VIEWS = {'x': torch.flatten}"),
    "the variation sorted failed": target(extra="VARIATIONS = {'sorted': lambda inputs: inputs['y']}"),
}


@pytest.mark.parametrize(("cause", "operation"), UNFIT_TARGETS.items(), ids=UNFIT_TARGETS)
def test_a_target_that_cannot_judge_is_refused(cause, operation):
    with pytest.raises(InputError, match=cause):
        check(operation, ELEMENTWISE)
