"""The built-in targets' references, held against their contracts worked another way in float64."""

import re
import shutil
from importlib import import_module

import ml_dtypes
import numpy as np
import pytest
import torch
from support import EXAMPLE, invoke
from test_mxfp4_moe import decode

from harness import ROOT
from harness.child.compare import row_error
from harness.errors import InputError
from harness.rules import load_rules
from harness.target import BUILT_IN, built_in_names, locate_target


def rmsnorm(x, weight):
    return x * weight / np.hypot(np.linalg.norm(x, axis=1, keepdims=True) / len(weight) ** 0.5, 1e-3)


def softmax(x):
    return np.exp(x - np.logaddexp.reduce(x, axis=1, keepdims=True))


def cross_entropy(logits, labels):
    return [0 if label < 0 else -np.log(p[label]) for p, label in zip(softmax(logits), labels, strict=True)]


def embedding_backward(grad, ids, vocabulary):
    return np.eye(vocabulary)[ids].T @ grad


def mxfp4_gemm(x, blocks, scales):
    return x @ decode(torch.from_numpy(blocks), torch.from_numpy(scales)).T


def mla_decode(q, cache, page_table, lengths):
    out = []
    for query, pages, length in zip(q, page_table, lengths, strict=True):
        keys = np.array([cache[pages[t // 64], t % 64] for t in range(length)])
        out.append(softmax(query @ keys.T / 192**0.5) @ keys[:, :512])
    return np.array(out)


def trimul(x, mask, **w):
    def norm(rows, name):
        standard = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
        return standard * w[f"{name}_weight"] + w[f"{name}_bias"]

    def gated(values, name):
        return values / (1 + np.exp(-z @ w[f"{name}_gate_weight"].T))

    z = norm(x, "norm")
    left, right = (gated(z @ w[f"{side}_proj_weight"].T, side) for side in ("left", "right"))
    mixed = np.empty(left.shape)
    for b, i, j in np.ndindex(mask.shape):
        both = np.flatnonzero(mask[b, i] * mask[b, j])
        mixed[b, i, j] = (left[b, i, both] * right[b, j, both]).sum(0)
    return gated(norm(mixed, "to_out_norm"), "out") @ w["to_out_weight"].T


CONTRACTS = {
    function.__name__: function
    for function in (rmsnorm, softmax, cross_entropy, embedding_backward, mxfp4_gemm, mla_decode, trimul)
}
TARGETS = {name: import_module(f"harness.targets.{name}.target") for name in CONTRACTS}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(target, actual, expected):
    return getattr(target, "compare", row_error)(actual, expected)


def as_numpy(value):
    if not torch.is_tensor(value):
        return value
    return (value.double() if value.is_floating_point() else value).numpy()


def test_every_built_in_target_is_tested_documented_and_has_skills():
    assert built_in_names() == sorted([*CONTRACTS, "mxfp4_moe"])
    page = (ROOT / "docs" / "built-in.md").read_text()
    for name in built_in_names():
        assert f"(../harness/targets/{name}/contract.md)" in page
        assert load_rules("sm_90", name).skills


@pytest.mark.parametrize("name", TARGETS)
def test_the_reference_agrees_with_the_contract(name):
    target = TARGETS[name]
    for shape in target.CHECK_SHAPES:
        inputs = target.make_inputs(**shape)
        actual = target.reference(**inputs)
        exact = torch.tensor(CONTRACTS[name](**{key: as_numpy(value) for key, value in inputs.items()}))
        # One step of bfloat16; in float32, far less than kernels are allowed.
        allowed = 2**-7 if actual.dtype == torch.bfloat16 else target.TOLERANCE / 20
        assert error(target, actual, exact.to(actual.dtype)) <= allowed, shape


@pytest.mark.parametrize("name", TARGETS)
def test_the_reference_needs_no_values_so_that_a_baseline_can_be_captured(name):
    target = TARGETS[name]
    with torch.device("meta"):
        assert all(target.reference(**target.make_inputs(**shape)).is_meta for shape in target.SHAPES)


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_torch_compiles_the_reference_as_one_graph(name):
    target = TARGETS[name]
    inputs = target.make_inputs(**target.CHECK_SHAPES[-1])
    compiled = torch.compile(target.reference, fullgraph=True)
    assert error(target, compiled(**inputs), target.reference(**inputs)) <= target.TOLERANCE


@pytest.mark.parametrize(
    ("name", "baseline"),
    [
        *((name, "torch.compile, max-autotune") for name in ("rmsnorm", "softmax", "cross_entropy")),
        ("rmsnorm", "torch.rms_norm"),
        ("embedding_backward", "torch.embedding_dense_backward"),
        ("mla_decode", "torch.compile of matmuls"),
        ("trimul", "torch.compile in float16"),
    ],
)
def test_the_baselines_that_need_only_torch_agree_with_the_reference(name, baseline, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    target = TARGETS[name]
    inputs = target.make_inputs(**target.CHECK_SHAPES[1])
    assert (
        error(target, target.BASELINES[baseline]()(**inputs), target.reference(**inputs)) <= target.TOLERANCE
    )


@pytest.mark.parametrize(
    ("name", "shape", "moved", "operations"),
    [
        ("rmsnorm", (3, 10), 2 * (30 + 10 + 30), 4 * 30),
        ("softmax", (3, 10), 2 * (30 + 30), 5 * 30),
        ("cross_entropy", (32, 10), 2 * 30 * 10 + (8 + 4) * 32, 4 * 30 * 10),
        ("embedding_backward", (3, 7, 10), 2 * 30 + 8 * 3 + 2 * 70, 30),
        ("mxfp4_gemm", (3, 5, 64), 2 * 3 * 64 + 5 * (32 + 2) + 2 * 3 * 5, 2 * 3 * 5 * 64),
        ("mla_decode", (4, 2, 70, True), 2 * (200 * 576 + 8 * 576 + 8 * 512), 2 * 200 * 2 * (576 + 512)),
        ("trimul", (1, 3, 256), 4 * (9 * 513 + 6 * 128 * 256 + 2 * 384), 2 * 9 * 128 * (6 * 256 + 3)),
    ],
)
def test_least_work_counts_what_the_contract_says(name, shape, moved, operations):
    assert TARGETS[name].least_work(**TARGETS[name].make_inputs(*shape)) == (moved, operations)


def test_mxfp4_is_decoded_exactly_in_bfloat16_for_every_byte_and_every_scale_in_range():
    blocks = torch.arange(256, dtype=torch.uint8).expand(252, -1).contiguous()
    scales = torch.arange(1, 253, dtype=torch.uint8)[:, None].expand(-1, 16).contiguous()
    weights = TARGETS["mxfp4_gemm"].dequantize(blocks, scales).bfloat16()
    assert np.array_equal(as_numpy(weights), decode(blocks, scales))


def test_tokens_follow_zipfs_law():
    counts = TARGETS["embedding_backward"].make_inputs(65536, 50257, 1)["ids"].bincount()
    assert (counts.topk(3).values / 65536).tolist() == pytest.approx([0.088, 0.044, 0.029], rel=0.1)


def test_an_embeddings_gradient_summed_in_bfloat16_misses_the_tolerance():
    target = TARGETS["embedding_backward"]
    for _ in range(20):
        grad, ids, vocabulary = target.make_inputs(**target.CHECK_SHAPES[-1]).values()
        sums = np.zeros((vocabulary, grad.shape[1]), ml_dtypes.bfloat16)
        np.add.at(sums, ids.numpy(), as_numpy(grad).astype(sums.dtype))
        actual = torch.from_numpy(sums.astype(np.float32)).bfloat16()
        assert error(target, actual, target.reference(grad, ids, vocabulary)) > target.TOLERANCE


def test_the_paged_cache_holds_nan_wherever_it_holds_no_token():
    _, cache, page_table, lengths = TARGETS["mla_decode"].make_inputs(8, 1, 300).values()
    assert len(page_table.unique()) == len(cache)
    assert len(lengths.unique()) > 4
    for tokens, length in zip(cache[page_table].flatten(1, 2), lengths, strict=True):
        assert tokens[:length].isfinite().all()
        assert tokens[length:].isnan().all()


def test_trimul_takes_its_inputs_in_the_order_of_its_reference():
    target = TARGETS["trimul"]
    inputs = target.make_inputs(1, 3, 128)
    assert target.reference(*inputs.values()).equal(target.reference(**inputs))


def test_trimul_accepts_just_what_allclose_does():
    target, expected = TARGETS["trimul"], torch.tensor([0.0, -0.5, 30.0])
    for index, step in enumerate((0.02, 0.03, 0.62)):
        for factor in (0.99, -0.99, 1.01, -1.01, torch.nan):
            actual = expected.clone()
            actual[index] += factor * step
            passes = target.compare(actual, expected) <= target.TOLERANCE
            assert passes == torch.allclose(actual, expected, 0.02, 0.02) == (abs(factor) < 1)


def test_a_folder_with_a_built_in_name_is_never_passed_over_in_silence(tmp_path, monkeypatch):
    mine = shutil.copytree(EXAMPLE, tmp_path / "rmsnorm")
    (tmp_path / "softmax").mkdir()
    (tmp_path / "trimul").mkdir()
    for suffix in ("json", "jsonl"):
        (tmp_path / "trimul" / f"mine.{suffix}").touch()
    with pytest.raises(InputError, match="both a built-in target and a folder"):
        locate_target("trimul", tmp_path)

    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=re.escape(f"give {mine} or {BUILT_IN / 'rmsnorm'}")):
        locate_target("rmsnorm")
    assert locate_target("./rmsnorm").samefile(mine / "target.py")
    assert locate_target("softmax") == BUILT_IN / "softmax" / "target.py"
    assert locate_target("rmsnorm", tmp_path / "softmax") == BUILT_IN / "rmsnorm" / "target.py"
    assert "rmsnorm" in invoke("targets").stdout

    monkeypatch.chdir(BUILT_IN)
    assert locate_target("rmsnorm") == BUILT_IN / "rmsnorm" / "target.py"
