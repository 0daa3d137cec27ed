"""The built-in targets pass their shipped kernels, and reject the mistakes that their operations invite."""

from importlib import import_module

import pytest
from support import MOE_KERNELS, edit
from verdicts import interpretable, interpreted, job

from harness.architectures import find_architecture
from harness.check import check
from harness.child.shapes import labelled
from harness.compile import compile_kernel
from harness.jobs import Case, Job
from harness.promotion import Entrant, challenge
from harness.target import Outline, locate_target, read_target
from harness.verify import call_and_check

ATOMIC = 'tl.atomic_add(sums + row * D + column, values, live, sem="relaxed")'
LABEL = "tl.load(labels + token)"

# For each target, each mistake: which of CHECK_SHAPES shows it, and the edit that puts it into the seed.
MISTAKES = {
    "rmsnorm": {
        "no epsilon": (2, " + 1e-6", ""),
        "squares in float16": (2, "row * row", "(row * row).to(tl.float16).to(tl.float32)"),
    },
    "softmax": {
        "padding read as zero": (1, 'float("-inf")', "0.0"),
        "a maximum that starts at -inf": (2, "-3e38", 'float("-inf")'),
        "small values dropped": (0, "/ mass", "/ mass * (values > peak - 16)"),
    },
    "cross_entropy": {
        "no maximum": (1, "tl.maximum(peak, tl.max(values))", "0.0"),
        "ignored tokens taken for label 0": (1, LABEL, f"tl.maximum({LABEL}, 0)"),
    },
    "embedding_backward": {
        "repeats overwritten": (1, ATOMIC, "tl.store(sums + row * D + column, values, live)"),
    },
    "mxfp4_gemm": {
        "scales read past their end": (2, ", group < K // 32, 127)", ")"),
        "activations through float16": (2, "dot_scaled(a,", "dot_scaled(a.to(tl.float16).to(tl.bfloat16),"),
    },
    "mla_decode": {
        "only the scores masked": (2, "key + latent, live[:, None], 0.0", "key + latent"),
        "spans merged as equals": (2, "tl.load(logs + row * splits + split)", "0.0"),
    },
    "trimul": {
        "the mask ignored": (1, " * tl.load(mask + pair, pair < pairs)", ""),
        "incoming edges": (1, "left, right.mT", "left.mT, right"),
    },
}


def target(name):
    return read_target(locate_target(name))


def seed(name):
    return (locate_target(name).with_name("kernels") / "seed.py").read_text()


def for_hopper(name):
    return (locate_target(name).with_name("kernels") / "sm_90.py").read_text()


def failure_at(name, source, index):
    """Under the interpreter at one of CHECK_SHAPES, which takes a fraction of a whole check's time."""
    shape = list(labelled(import_module(f"harness.targets.{name}.target").CHECK_SHAPES))[index]
    source = interpretable(source)
    outline = Outline(shapes=[], check_shapes=[shape], small_shapes=[shape])
    job = Job(target=target(name), outline=outline, source=source, arch=find_architecture("sm_90"), seed=0)
    return call_and_check(job, [Case(shape=shape)], on_gpu=False).failure


@pytest.mark.parametrize("name", MISTAKES)
def test_the_seed_is_right_at_the_last_small_shape(name):
    assert failure_at(name, seed(name), -1) is None


def test_the_moe_seed_is_right_at_the_last_small_shape():
    assert failure_at("mxfp4_moe", (MOE_KERNELS / "seed.py").read_text(), -1) is None


@pytest.mark.parametrize("name", ["rmsnorm", "cross_entropy"])
def test_the_hopper_kernels_in_triton_are_right_at_the_last_small_shape(name):
    assert failure_at(name, for_hopper(name), -1) is None


@pytest.mark.parametrize("name", MISTAKES)
def test_the_hopper_kernel_compiles_with_no_spill_and_no_remark(name):
    made = job(target(name), for_hopper(name))
    build = compile_kernel(made, made.timed_cases({})[-1:])
    assert (build.failure, build.remarks) == (None, [])
    assert {kernel.spill_bytes for kernel in build.kernels} == {0}


@pytest.mark.parametrize(("name", "mistake"), [(name, each) for name in MISTAKES for each in MISTAKES[name]])
def test_a_plausible_mistake_is_rejected(name, mistake):
    index, old, new = MISTAKES[name][mistake]
    failure = failure_at(name, edit(seed(name), old, new), index)
    assert failure, "it passed"
    assert failure.kind == "wrong_output", failure


@pytest.mark.slow
def test_a_kernel_that_sums_an_embeddings_gradient_in_bfloat16_is_rejected():
    # The interpreter has no atomics on bfloat16, but it runs one program at a time: give each one token.
    source = edit(seed("embedding_backward"), "BLOCK_T: int = 16", "BLOCK_T: int = 1")
    source = edit(
        source, ATOMIC, "at = sums + row * D + column; tl.store(at, tl.load(at, live) + values, live)"
    )
    assert failure_at("embedding_backward", source, -1) is None
    narrow = edit(source, ", dtype=torch.float32", "")
    assert failure_at("embedding_backward", narrow, -1).kind == "wrong_output"


@pytest.mark.slow
@pytest.mark.parametrize("name", MISTAKES)
def test_the_seed_passes_a_whole_check_and_every_hidden_shape(name):
    evidence = check(target(name), interpretable(seed(name)), arch="sm_90")
    assert evidence.verdict == "passed", evidence.failure
    assert {"signed", "large", "heavy_tails", "offset"} <= set(evidence.variations)
    assert evidence.build.kernels
    assert not evidence.build.notes
    assert interpreted(target(name), seed(name), thorough=True).failure is None


@pytest.mark.gpu
@pytest.mark.parametrize("name", MISTAKES)
def test_the_seed_passes_on_a_gpu(name):
    evidence = check(target(name), seed(name), with_profile=False)
    assert evidence.verdict == "passed", evidence.failure
    assert evidence.card


@pytest.mark.gpu
@pytest.mark.parametrize("name", MISTAKES)
def test_on_hopper_its_kernel_passes_every_hidden_shape_and_the_sanitizer(name, card):
    if card.arch != "sm_90":
        pytest.skip("this is no Hopper")
    evidence = check(target(name), for_hopper(name), with_profile=False)
    assert evidence.verdict == "passed", evidence.failure
    promotion = challenge(Entrant(job(target(name), for_hopper(name), card), evidence), None)
    assert (promotion.failure, promotion.unsanitized) == (None, None)
