"""RMSNorm of bfloat16 rows, at the hidden sizes of language models."""

from collections.abc import Callable

import torch
from torch import Tensor

EPSILON = 1e-6

SHAPES = [
    {"rows": 32768, "columns": 2880},
    {"rows": 16384, "columns": 4096},
    {"rows": 16384, "columns": 7168},
    {"rows": 8192, "columns": 16384},
    {"rows": 524288, "columns": 128},
    {"rows": 128, "columns": 4096},
]
CHECK_SHAPES = [
    {"rows": 1, "columns": 2880},
    {"rows": 13, "columns": 77},
    {"rows": 5, "columns": 1000, "wide": True},
]
CONSTANTS = ("weight",)
TOLERANCE = 1e-2
REQUIRE_GRAPH = True


def make_inputs(rows: int, columns: int, wide: bool = False) -> dict[str, Tensor]:
    x = torch.randn(rows, columns, dtype=torch.bfloat16)
    if wide:
        # Epsilon outweighs the first row, and the squares of the last overflow float16.
        x *= torch.logspace(-4, 3, rows)[:, None]
    return {"x": x, "weight": torch.randn(columns, dtype=torch.bfloat16)}


def reference(x: Tensor, weight: Tensor) -> Tensor:
    rows = x.float()
    return (rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + EPSILON) * weight).to(x.dtype)


def least_work(x: Tensor, weight: Tensor) -> tuple[int, int]:
    return 2 * x.nbytes + weight.nbytes, 4 * x.numel()


def _autotuned() -> Callable[..., Tensor]:
    """The harness captures its own graph."""
    return torch.compile(reference, mode="max-autotune-no-cudagraphs")


def _torch() -> Callable[..., Tensor]:
    return lambda x, weight: torch.nn.functional.rms_norm(x, weight.shape, weight, EPSILON)


def _flashinfer() -> Callable[..., Tensor]:
    from flashinfer.norm import rmsnorm

    return lambda x, weight: rmsnorm(x, weight, EPSILON)


def _quack() -> Callable[..., Tensor]:
    from quack.rmsnorm import rmsnorm_fwd

    return lambda x, weight: rmsnorm_fwd(x, weight, eps=EPSILON)[0]


BASELINES = {
    "torch.compile, max-autotune": _autotuned,
    "torch.rms_norm": _torch,
    "flashinfer": _flashinfer,
    "quack": _quack,
}
