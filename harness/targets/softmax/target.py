"""Softmax of bfloat16 rows, from attention scores to whole vocabularies."""

from collections.abc import Callable

import torch
from torch import Tensor

NEGLIGIBLE = 1e-30
"""Probabilities below this may underflow to zero."""

SHAPES = [
    {"rows": 65536, "columns": 1024},
    {"rows": 16384, "columns": 4096},
    {"rows": 4096, "columns": 32768},
    {"rows": 2048, "columns": 50257},
    {"rows": 1024, "columns": 128256},
    {"rows": 32, "columns": 128256},
]
CHECK_SHAPES = [
    {"rows": 1, "columns": 5003},
    {"rows": 7, "columns": 77, "shifted": True},
    {"rows": 2, "columns": 9001, "masked": True},
]
TOLERANCE = 1e-2
REQUIRE_GRAPH = True


def make_inputs(rows: int, columns: int, shifted: bool = False, masked: bool = False) -> dict[str, Tensor]:
    x = 3 * torch.randn(rows, columns, dtype=torch.bfloat16)
    if shifted:
        # Padding read as zero swamps the first row, and a bare exponential overflows on the last.
        x += torch.linspace(-100, 100, rows)[:, None]
    if masked:
        x[0::2, : columns * 15 // 16] = -torch.inf
        x[1::2, columns // 16 + 1 :] = -torch.inf
    return {"x": x}


def reference(x: Tensor) -> Tensor:
    return x.softmax(-1)


def compare(actual: Tensor, expected: Tensor) -> float:
    """The largest relative error of any probability. A row's norm would see only its few largest."""
    assert actual.dtype == expected.dtype, f"its dtype is {actual.dtype}, not {expected.dtype}"
    return float(((actual.float() - expected).abs() / (expected.float() + NEGLIGIBLE / TOLERANCE)).max())


def least_work(x: Tensor) -> tuple[int, int]:
    return 2 * x.nbytes, 5 * x.numel()


def _autotuned() -> Callable[..., Tensor]:
    """The harness captures its own graph."""
    return torch.compile(reference, mode="max-autotune-no-cudagraphs")


def _quack() -> Callable[..., Tensor]:
    from quack.softmax import softmax_fwd

    # Its loads are 16 bytes wide, so it needs aligned rows.
    return lambda x: reference(x) if x.shape[1] % 8 else softmax_fwd(x)


BASELINES = {"torch.compile, max-autotune": _autotuned, "quack": _quack}
