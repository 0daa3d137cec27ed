"""LayerNorm's gradients for its input, weight and bias. There is no kernel to start from."""

import torch
from torch import Tensor

SHAPES = [
    {"rows": 32768, "columns": 1024},
    {"rows": 16384, "columns": 2880},
    {"rows": 4096, "columns": 12288},
]
CHECK_SHAPES = [{"rows": 37, "columns": 1000}, {"rows": 3, "columns": 77}]


def make_inputs(rows: int, columns: int) -> dict[str, Tensor]:
    x, grad = torch.randn(rows, columns).bfloat16(), torch.randn(rows, columns).bfloat16()
    return {"x": x, "grad": grad, "weight": torch.randn(columns).bfloat16()}


def reference(x: Tensor, grad: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    centred = x.float() - x.float().mean(-1, keepdim=True)
    scale = torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)
    normal, pull = centred * scale, grad.float() * weight.float()
    grad_x = scale * (pull - pull.mean(-1, keepdim=True) - normal * (pull * normal).mean(-1, keepdim=True))
    return grad_x.bfloat16(), (grad.float() * normal).sum(0), grad.float().sum(0)


def least_work(x: Tensor, grad: Tensor, weight: Tensor) -> tuple[int, int]:
    return 3 * x.nbytes, 16 * x.numel()
