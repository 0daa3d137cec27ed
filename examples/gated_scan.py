"""Causal linear attention with one forget gate for each head and token, as in Mamba-2.

For each head: state = sigmoid(gate[t]) * state + outer(k[t], v[t]), and out[t] = q[t] @ state.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

SHAPES = [
    {"heads": 256, "tokens": 2048, "width": 64},
    {"heads": 16, "tokens": 8192, "width": 128},
]
CHECK_SHAPES = [{"heads": 2, "tokens": 333, "width": 64}, {"heads": 1, "tokens": 70, "width": 128}]
CHUNK = 64


def make_inputs(heads: int, tokens: int, width: int) -> dict[str, Tensor]:
    q, k, v = (torch.randn(heads, tokens, width, dtype=torch.bfloat16) for _ in range(3))
    return {"q": q, "k": k, "v": v, "gate": torch.randn(heads, tokens) + 8 * torch.rand(heads, 1)}


def reference(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    tokens, dtype = q.shape[1], q.dtype
    q, k, v, forget = (
        pad(x.to(gate.dtype), (0, 0, 0, -tokens % CHUNK)).unflatten(1, (-1, CHUNK))
        for x in (q, k, v, logsigmoid(gate)[..., None])
    )
    within, across = _kept(forget), _kept(forget.sum(2))
    states = across @ ((k * within[..., -1, :, None]).mT @ v).flatten(2)
    before = pad(states[:, :-1], (0, 0, 1, 0)).unflatten(2, (k.shape[-1], -1))
    out = (q @ k.mT * within) @ v + forget.cumsum(2).exp() * q @ before
    return out.flatten(1, 2)[:, :tokens].to(dtype)


def _kept(forget: Tensor) -> Tensor:
    """At [i, j], the share of step j's addition that is left at step i."""
    return forget.expand(*forget.shape[:-1], forget.shape[-2]).tril(-1).cumsum(-2).exp().tril()


def least_work(q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> tuple[int, int]:
    return 4 * q.nbytes + gate.nbytes, 4 * q.numel() * q.shape[-1]
