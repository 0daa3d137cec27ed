"""RMSNorm that holds whole rows in registers: one for each program, or several if they are short."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Values for a thread, the fewest warps for a program, and the eviction policy of x.
# x is read once, yet on an H100 evict_last measured 1% faster than no policy, and evict_first 2% slower.
KNOBS = {
    "PLAN": [
        (32, 4, "evict_last"),
        (32, 4, ""),
        (32, 4, "evict_first"),
        (16, 8, "evict_last"),
        (16, 8, ""),
        (8, 8, "evict_first"),
    ]
}


@triton.jit
def _rmsnorm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    R: tl.tensor,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    EVICTION: tl.constexpr,
    ONE_WAVE: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * ROWS
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    at, inside = first * C + (row * C + column), column < C
    if ROWS > 1:
        inside &= first + row < R

    values = tl.load(x + at, inside, 0.0, eviction_policy=EVICTION).to(tl.float32)
    gains = tl.load(weight + column.broadcast_to(ROWS, WIDTH), column < C, 0.0).to(tl.float32)

    # With one wave of programs, latency is all. Moving the weights' signs to x changes no result, but makes
    # the sum depend on them, so the compiler cannot put off their load until x has arrived.
    if ONE_WAVE:
        values, gains = tl.where(gains < 0, -values, values), tl.abs(gains)

    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1 / C) + 1e-6)
    tl.store(out + at, values * scale * gains, inside)


def run(x: Tensor, weight: Tensor, PLAN: tuple[int, int, str] = (32, 4, "evict_last")) -> Tensor:
    (rows, columns), out = x.shape, torch.empty_like(x)
    per_thread, fewest_warps, eviction = PLAN
    width = triton.next_power_of_2(columns)
    tile = max(width, 32 * fewest_warps * per_thread)
    tile_rows, warps = tile // width, min(tile // (32 * per_thread), 32)
    one_wave = rows * width <= 2**21
    _rmsnorm[(triton.cdiv(rows, tile_rows),)](
        x, weight, out, rows, columns, tile_rows, width, eviction, one_wave, num_warps=warps
    )
    return out
