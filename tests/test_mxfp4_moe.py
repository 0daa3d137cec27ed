import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from support import MOE, MOE_KERNELS, edit
from verdicts import interpretable, job

from harness.check import check
from harness.compile import compile_kernel
from harness.targets.mxfp4_moe import target
from harness.targets.mxfp4_moe.kernels import sm_90, sm_90_packed_scales

SEED = (MOE_KERNELS / "seed.py").read_text()


def decode(blocks, scales):
    """MXFP4 by ml_dtypes, in float64."""
    codes = np.stack((blocks.numpy() & 15, blocks.numpy() >> 4), -1).reshape(*blocks.shape[:-1], -1)
    factors = scales.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * factors.repeat(32, -1)


def test_decoding_agrees_with_ml_dtypes_for_every_byte_and_every_scale_in_range():
    blocks = torch.arange(256, dtype=torch.uint8).expand(252, -1).contiguous()
    scales = torch.arange(1, 253, dtype=torch.uint8)[:, None].expand(-1, 16).contiguous()
    table = target.byte_values("cpu")
    assert np.array_equal(target.dequantize(blocks, scales, table).numpy(), decode(blocks, scales))


@pytest.mark.parametrize("wide_scales", [False, True])
def test_the_reference_agrees_with_the_contract_worked_token_by_token(wide_scales):
    torch.manual_seed(0)
    inputs = target.make_inputs(5, experts=6, hidden=640, inter=64, wide_scales=wide_scales)
    x, ids, weights, *layer = inputs.values()
    gate_up, down = decode(*layer[:2]), decode(*layer[3:5])
    expected = np.zeros(x.shape)
    for token, slot in np.ndindex(*ids.shape):
        e = ids[token, slot]
        both = gate_up[e] @ x[token].double().numpy() + layer[2][e].double().numpy()
        gate, up = np.minimum(both[0::2], 7), np.clip(both[1::2], -7, 7)
        y = down[e] @ (gate / (1 + np.exp(-1.702 * gate)) * (up + 1)) + layer[5][e].double().numpy()
        expected[token] += weights[token, slot].item() * y
    error = np.linalg.norm(target.reference(**inputs).numpy() - expected, axis=1)
    assert (error < 1e-5 * np.linalg.norm(expected, axis=1)).all()


def test_routing_is_as_the_cases_say():
    torch.manual_seed(0)

    def loads(routing):
        ids = target.make_inputs(4096, routing, hidden=32, inter=32)["topk_ids"]
        assert (ids.sort().values.diff() > 0).all()
        return ids.flatten().bincount(minlength=128).sort(descending=True).values

    assert len(target.SHAPES) == 16
    assert loads("same").tolist() == [4096] * 4 + [0] * 124
    assert loads("uniform")[0] < 1.5 * 128
    assert loads("zipf")[0] > 15 * 128


def test_least_work_counts_only_the_experts_in_use():
    with torch.device("meta"):
        inputs = target.make_inputs(2)
    inputs["topk_ids"] = torch.tensor([[0, 1, 2, 3], [2, 3, 4, 5]])
    weights = 3 * 2880 * 2880
    expert_bytes = weights // 2 + weights // 32 + 3 * 2880 * 2
    assert target.least_work(**inputs) == (6 * expert_bytes + 2 * 2 * 2880 * 2, 8 * 2 * weights)


def test_an_unmasked_read_past_the_scales_is_caught():
    # One token on all of four experts, so that the last row of the scales is sure to be used.
    shape = "CHECK_SHAPES = SHAPES = [dict(tokens=1, experts=4, hidden=160, inter=96)]"
    variant = MOE.model_copy(update={"source": MOE.source + shape})
    failure = check(variant, edit(interpretable(SEED), ", group < K // 32, 127)", ")")).failure
    assert failure.kind == "wrong_output"
    assert "not finite" in failure.message


def test_the_hopper_kernel_repacks_the_weights_without_loss():
    """The words are read here as `decode` and `multiply` read them."""
    inputs = target.make_inputs(**target.CHECK_SHAPES[-1])
    blocks, scales, bias = (inputs[f"down_{part}"] for part in ("blocks", "scales", "bias"))
    packed, factors, _ = sm_90._repack(blocks, scales, bias)
    words = packed[..., :512].long().unflatten(-1, (32, 4, 2, 2)) & 0xFFFFFFFF
    twice = words << 32 | words
    last = twice >> 2 & 0x81808180 | words << 6 & 0x00400040
    codes = (torch.stack((words, words << 4, twice >> 6, last), -1) & 0x81C081C0).int().view(torch.bfloat16)
    exponents = packed[..., 512:].contiguous().view(torch.uint8).unflatten(-1, (32, 1, 2, 2, 1, 1))
    values = codes.double().unflatten(-1, (4, 2)) * torch.exp2(exponents.double() - 127)
    weights = torch.einsum("eksqtpgoh->esqpkgoth", values).flatten(4).flatten(1, 3) * factors
    expected = target.dequantize(blocks, scales, target.byte_values("cpu"))
    assert weights[:, :160, :96].equal(expected.double())
    assert not weights[:, :, 96:].any()


@pytest.mark.parametrize("span", [0, 15, 16, 100])
def test_scales_are_packed_without_loss_and_as_nibbles_only_where_they_fit(span):
    """They are read here as `even_factors` and `odd_factors` read them."""
    torch.manual_seed(span)
    scales = (torch.randint(60, 140, (2, 192, 1)) + torch.randint(span + 1, (2, 192, 6))).byte()
    scales[1, 77, :2] = scales[1, 77].min() + torch.tensor([0, span])
    nibble = sm_90_packed_scales._fits_nibbles(scales)
    assert nibble == (span <= 15)
    stored, multipliers = sm_90_packed_scales._pack_scales(scales, 1, 3, nibble)
    fields = 224 + torch.stack((stored & 15, stored >> 4), -1) if nibble else stored
    fields = torch.einsum("ekqgp->eqpkg", fields.reshape(2, 3, 96, 2, 2)).reshape(scales.shape)
    factors = torch.exp2(fields.double() - 127) * 2.0**-126 * multipliers[:, :, None].double()
    assert factors.equal(torch.exp2(scales.double() - 127))


@pytest.mark.parametrize(
    ("kernel", "tokens", "launches"),
    [
        ("sm_90.py", 4, ["mark_pending", "few_experts"]),
        ("sm_90.py", 16, ["_group", "experts", "_combine"]),
        ("sm_90.py", 4096, ["_group", "dense_experts", "_combine_sorted"]),
        ("sm_90_packed_scales.py", 4, ["moe_stream", "moe_combine"]),
        ("sm_90_packed_scales.py", 16, ["moe_route", "moe_tiled", "moe_combine"]),
        ("sm_90_packed_scales.py", 4096, ["moe_sort", "moe_gather", "moe_tiled", "moe_combine"]),
    ],
)
def test_each_path_of_a_hopper_kernel_compiles_with_its_wgmmas_overlapped(kernel, tokens, launches):
    made = job(MOE, (MOE_KERNELS / kernel).read_text())
    cases = [case for case in made.timed_cases({}) if case.shape == f"tokens={tokens} routing=uniform"]
    build = compile_kernel(made, cases)
    assert (build.failure, build.remarks, build.notes) == (None, [], [])
    assert [(kernel.name, kernel.spill_bytes) for kernel in build.kernels] == [(name, 0) for name in launches]


STAND_IN = '''
import sys, types, torch
from harness.child.interpreter import repair_interpreter
from harness.targets.mxfp4_moe import target

class HummingLayer(torch.nn.Module):
    """What Humming's two modes compute from their lists, in plain torch."""
    def __init__(self, shape_n, **options):
        super().__init__()
        self.humming_config = shape_n
    def load_from_tensors(self, found):
        table = target.byte_values("cpu")
        self.weight = target.dequantize(found["weight"], found["weight_scale"], table)
        self.bias = found["bias"]
    def transform(self): pass
    def forward(self, x, valid_shape_m, top_k=1, sorted_ids=None, expert_layout=None, **layout):
        out = torch.full((valid_shape_m, self.weight.shape[1]), torch.nan)
        if sorted_ids is None:
            groups = enumerate(torch.arange(*ends) for ends in expert_layout.unfold(0, 2, 1).tolist())
        else:
            tiles = sorted_ids[: layout["num_tokens_padded"]].view(-1, HEIGHTS[self.humming_config])
            groups = zip(layout["expert_ids"], (tile[tile != valid_shape_m] for tile in tiles))
        for expert, rows in groups:
            out[rows] = x[rows // top_k].float() @ self.weight[expert].T + self.bias[expert]
        return out.bfloat16()

repair_interpreter()
HEIGHTS = {192: 16, 160: 8}
heuristics = lambda rows, gemm_type: [[0, 2**30, {"block_shape": [HEIGHTS[rows]]}]]
library = types.SimpleNamespace(HummingLayer=HummingLayer, get_heuristics_config=heuristics)
sys.modules.update(dict.fromkeys(["humming", "humming.layer", "humming.tune"], library))
for shape in target.CHECK_SHAPES[2:4]:
    for mode in ("indexed", "grouped"):
        inputs = target.make_inputs(**shape)
        print(target.compare(target.BASELINES[f"humming, {mode}"]()(**inputs), target.reference(**inputs)))
'''


@pytest.mark.slow
def test_our_glue_around_a_stand_in_for_humming_agrees_with_the_reference():
    printed = subprocess.check_output(
        [sys.executable, "-c", STAND_IN], env=os.environ | {"TRITON_INTERPRET": "1"}
    )
    assert [float(error) < 1e-2 for error in printed.split()] == [True] * 4
