"""The MXFP4 expert layer of gpt-oss-120b: 128 experts, top 4, hidden and intermediate size 2880."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

import torch
from torch import Tensor

TOP_K, ALPHA, LIMIT = 4, 1.702, 7.0
WIDE = 40  # binades by which the wide-scales case shifts scales, either way
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

SHAPES = [
    {"tokens": tokens, "routing": routing}
    for routing in ("uniform", "zipf")
    for tokens in (1, 4, 16, 64, 256, 1024, 4096, 8192)
]
CHECK_SHAPES = [
    # One token, with K = 2880 in the first product and then in the second.
    {"tokens": 1, "experts": 6, "hidden": 2880, "inter": 96},
    {"tokens": 3, "experts": 6, "hidden": 160, "inter": 2880, "routing": "same"},
    # Every token on the same four experts, in a count off any tile size; the others get none.
    {"tokens": 261, "experts": 6, "hidden": 160, "inter": 96, "routing": "same"},
    {"tokens": 37, "experts": 6, "hidden": 160, "inter": 96, "routing": "zipf"},
    {"tokens": 19, "experts": 6, "hidden": 160, "inter": 96, "wide_scales": True},
]
CONSTANTS = ("gate_up_blocks", "gate_up_scales", "gate_up_bias", "down_blocks", "down_scales", "down_bias")
# In gpt-oss's checkpoints, each scale's 16 bytes of blocks have an axis of their own.
VIEWS = dict.fromkeys(("gate_up_blocks", "down_blocks"), lambda blocks: blocks.flatten(2))
TOLERANCE = 1e-2
REQUIRE_GRAPH = True
PREPARED_LIMIT = 1.1


def make_inputs(
    tokens: int,
    routing: str = "uniform",
    experts: int = 128,
    hidden: int = 2880,
    inter: int = 2880,
    wide_scales: bool = False,
) -> dict[str, Tensor]:
    rank = torch.randperm(experts) + 1.0
    odds = {"uniform": torch.ones_like(rank), "zipf": 1 / rank, "same": (rank <= TOP_K).float()}[routing]
    batch = {
        "topk_ids": torch.multinomial(odds.expand(tokens, -1), TOP_K).int(),
        "topk_weights": torch.randn(tokens, TOP_K).softmax(-1),
    }
    x = torch.randn(tokens, hidden).bfloat16()
    gate_up, down = _projection(experts, 2 * inter, hidden), _projection(experts, hidden, inter)
    if wide_scales:
        # x undoes the shift of each group of 32, so that the smallest scales matter as much as the largest.
        shifts = torch.linspace(-WIDE, WIDE, hidden // 32).round()[torch.randperm(hidden // 32)]
        gate_up[1].copy_(gate_up[1] + shifts)
        x *= torch.exp2(-shifts).repeat_interleave(32)
        down[1].copy_(down[1] + torch.linspace(-WIDE, WIDE, experts).round()[:, None, None])
    return {"x": x, **batch, **dict(zip(CONSTANTS, gate_up + down, strict=True))}


def _projection(experts: int, rows: int, columns: int) -> list[Tensor]:
    blocks = torch.randint(256, (experts, rows, columns // 2), dtype=torch.uint8)
    # 0xFF, which means NaN, follows the scales: reading past their end spoils the output.
    count = experts * rows * columns // 32
    scales = torch.full((count + 256,), 0xFF, dtype=torch.uint8)[:count].random_(118, 123)
    return [blocks, scales.view(experts, rows, -1), (0.1 * torch.randn(experts, rows)).bfloat16()]


def reference(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_blocks: Tensor,
    gate_up_scales: Tensor,
    gate_up_bias: Tensor,
    down_blocks: Tensor,
    down_scales: Tensor,
    down_bias: Tensor,
) -> Tensor:
    """The layer in float32."""
    table, out = byte_values(x.device), torch.zeros(x.shape, device=x.device)
    for e in topk_ids.unique().tolist():
        token, slot = (topk_ids == e).nonzero(as_tuple=True)
        both = x[token].float() @ dequantize(gate_up_blocks[e], gate_up_scales[e], table).T + gate_up_bias[e]
        gate, up = both[:, 0::2].clamp(max=LIMIT), both[:, 1::2].clamp(-LIMIT, LIMIT)
        activated = gate * torch.sigmoid(ALPHA * gate) * (up + 1)
        y = activated @ dequantize(down_blocks[e], down_scales[e], table).T + down_bias[e]
        out.index_add_(0, token, y * topk_weights[token, slot, None])
    return out


def byte_values(device: torch.device) -> Tensor:
    """Each byte's two E2M1 values, low nibble first. They are held as one int64, to be looked up at once."""
    values = torch.tensor([*E2M1, *(-value for value in E2M1)], device=device, dtype=torch.float32)
    return torch.stack((values.repeat(16), values.repeat_interleave(16)), dim=1).view(torch.int64).flatten()


def dequantize(blocks: Tensor, scales: Tensor, table: Tensor) -> Tensor:
    """There is one E8M0 scale for each 32 values."""
    values = table[blocks.int()].view(torch.float32).view(*scales.shape, 32)
    return (values * torch.exp2(scales.float() - 127)[..., None]).flatten(-2)


def compare(actual: Tensor, expected: Tensor) -> float:
    """The largest relative L2 error of any token's row."""
    assert actual.dtype == torch.bfloat16, f"its dtype is {actual.dtype}, not torch.bfloat16"
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def least_work(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, **weights: Tensor) -> tuple[int, int]:
    """Bytes that must cross device memory, and floating-point operations."""
    expert_bytes = sum(tensor[0].nbytes for tensor in weights.values())
    hidden, inter = x.shape[1], weights["gate_up_bias"].shape[1] // 2
    return topk_ids.unique().numel() * expert_bytes + 2 * x.nbytes, topk_ids.numel() * 6 * hidden * inter


def _rival(name: str) -> Callable[[], Callable[..., Tensor]]:
    return partial(resolve_name, f"harness.targets.mxfp4_moe.rivals.{name}")


BASELINES = {
    "humming, indexed": _rival("on_humming:indexed"),
    "humming, grouped": _rival("on_humming:grouped"),
    "triton_kernels": _rival("on_triton_kernels:layer"),
}
