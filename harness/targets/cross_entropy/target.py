"""Each token's cross-entropy loss, from bfloat16 logits over a language model's vocabulary."""

from collections.abc import Callable

import torch
from torch import Tensor

IGNORED = -100

SHAPES = [
    {"tokens": 8192, "vocabulary": 32000},
    {"tokens": 8192, "vocabulary": 50257},
    {"tokens": 4096, "vocabulary": 128256},
    {"tokens": 2048, "vocabulary": 201088},
    {"tokens": 512, "vocabulary": 262144},
]
CHECK_SHAPES = [
    {"tokens": 1, "vocabulary": 5003},
    {"tokens": 11, "vocabulary": 77, "shifted": True},
    {"tokens": 3, "vocabulary": 9001, "masked": True},
]
TOLERANCE = 1e-4
REQUIRE_GRAPH = True


def make_inputs(
    tokens: int, vocabulary: int, shifted: bool = False, masked: bool = False
) -> dict[str, Tensor]:
    logits = 3 * torch.randn(tokens, vocabulary, dtype=torch.bfloat16)
    if shifted:
        # Padding read as zero swamps the first rows, and a bare exponential overflows on the last.
        logits += torch.linspace(-100, 100, tokens)[:, None]
    first_allowed = vocabulary * 15 // 16 if masked else 0
    logits[:, :first_allowed] = -torch.inf
    labels = torch.randint(first_allowed, vocabulary, (tokens,))
    return {"logits": logits, "labels": labels.masked_fill(torch.randperm(tokens) % 16 == 1, IGNORED)}


def reference(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="none")


def compare(actual: Tensor, expected: Tensor) -> float:
    """The largest error of any token's loss. A norm over the tokens would hide one among thousands."""
    assert actual.dtype == expected.dtype, f"its dtype is {actual.dtype}, not {expected.dtype}"
    return float(((actual - expected).abs() / (1 + expected)).max())


def least_work(logits: Tensor, labels: Tensor) -> tuple[int, int]:
    """The logits of an ignored token need not be read."""
    values = int((labels != IGNORED).sum()) * logits.shape[1]
    return values * logits.itemsize + labels.nbytes + 4 * len(labels), 4 * values


def _autotuned() -> Callable[..., Tensor]:
    """The harness captures its own graph."""
    return torch.compile(reference, mode="max-autotune-no-cudagraphs")


def _quack() -> Callable[..., Tensor]:
    from quack.cross_entropy import cross_entropy_fwd

    return lambda logits, labels: cross_entropy_fwd(logits, labels, ignore_index=IGNORED)


BASELINES = {"torch.compile, max-autotune": _autotuned, "quack": _quack}
