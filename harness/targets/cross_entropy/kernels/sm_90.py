"""Cross-entropy that reads the logits once, in aligned vectors, and skips those of ignored tokens.

Long rows are cut into spans, so that all multiprocessors stay busy to the end. Each span yields
log(sum(exp(logits - logits[label]))), and the loss is the log-sum-exp of these.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# The most logits for a program, its warps, the vectors a thread loads at once, and their eviction policy.
KNOBS = {
    "PLAN": [
        (32768, 8, 4, "evict_first"),
        (32768, 8, 4, ""),
        (16384, 4, 4, "evict_first"),
        (16384, 4, 8, ""),
        (65536, 8, 4, ""),
        (65536, 16, 4, "evict_first"),
        (262144, 8, 8, "evict_first"),
    ]
}

IGNORED = tl.constexpr(-100)
LINE = tl.constexpr(64)  # Logits in a cache line.
LOWEST = tl.constexpr(-3.4e38)  # Finite, so that a stretch of -inf makes no NaN.


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """Shorter than tl.exp, which spends instructions on subnormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _spans(
    logits: tl.tensor,
    labels: tl.tensor,
    parts: tl.tensor,
    V: tl.constexpr,
    SPANS: tl.constexpr,
    STEPS: tl.constexpr,
    THREADS: tl.constexpr,
    VECTORS: tl.constexpr,
    EVICTION: tl.constexpr,
) -> None:
    if SPANS > 1:
        gdc_launch_dependents()
    program = tl.program_id(0)
    token, span = (program // SPANS).to(tl.int64), program % SPANS
    label = tl.load(labels + token)
    if label == IGNORED:
        tl.store(parts + program, 0.0)
        return
    begin = token * V
    chosen = tl.load(logits + begin + label)

    # A row is a body of whole cache lines between two ragged edges, which its first span takes.
    aligned = tl.cdiv(begin, LINE) * LINE
    head = (aligned - begin).to(tl.int32)
    body = tl.maximum(V - head, 0) // LINE * LINE
    thread = tl.arange(0, THREADS)
    ragged: tl.constexpr = V // LINE * LINE != V
    if ragged:
        edge = tl.where(thread < head, thread, thread + body)
        strays = tl.load(logits + begin + edge, edge < tl.where(span == 0, V, 0), float("-inf"))

    # Each thread keeps its own maximum and sum, so nothing is exchanged inside the loop.
    peak, mass = tl.full((THREADS,), LOWEST, tl.float32), tl.zeros((THREADS,), tl.float32)
    tile = (thread[:, None, None] + THREADS * tl.arange(0, VECTORS)[None, :, None]) * 8 + tl.arange(0, 8)
    for step in range(STEPS):
        column = (span * STEPS + step) * (THREADS * VECTORS * 8) + tile
        values = tl.load(logits + aligned + column, column < body, float("-inf"), eviction_policy=EVICTION)
        values = values.to(tl.float32)
        higher = tl.maximum(peak, tl.max(tl.max(values, 2), 1))
        mass = mass * _exp(peak - higher) + tl.sum(tl.sum(_exp(values - higher[:, None, None]), 2), 1)
        peak = higher
    if ragged:
        higher = tl.maximum(peak, strays.to(tl.float32))
        peak, mass = higher, mass * _exp(peak - higher) + _exp(strays.to(tl.float32) - higher)

    top = tl.max(peak)
    tl.store(parts + program, top - chosen.to(tl.float32) + tl.log(tl.sum(mass * _exp(peak - top))))


@triton.jit
def _merge(
    parts: tl.tensor,
    labels: tl.tensor,
    loss: tl.tensor,
    T: tl.tensor,
    SPANS: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, span = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, WIDTH)[None, :]
    label = tl.load(labels + token, token < T)
    gdc_wait()
    values = tl.load(parts + token[:, None] * SPANS + span, (token[:, None] < T) & (span < SPANS), LOWEST)
    top = tl.max(values, 1)
    total = top + tl.log(tl.sum(_exp(values - top[:, None]), 1))
    tl.store(loss + token, tl.where(label == IGNORED, 0.0, total), token < T)


def run(logits: Tensor, labels: Tensor, PLAN: tuple[int, int, int, str] = (16384, 4, 8, "")) -> Tensor:
    tokens, vocabulary = logits.shape
    longest, warps, vectors, eviction = PLAN
    spans = triton.cdiv(vocabulary, longest)
    steps = triton.cdiv(vocabulary, spans * 32 * warps * vectors * 8)
    parts = logits.new_empty(tokens * spans, dtype=torch.float32)
    _spans[(tokens * spans,)](
        logits, labels, parts, vocabulary, spans, steps, 32 * warps, vectors, eviction, num_warps=warps
    )
    if spans == 1:
        return parts

    loss = parts.new_empty(tokens)
    _merge[(triton.cdiv(tokens, 32),)](
        parts, labels, loss, tokens, spans, 32, triton.next_power_of_2(spans), num_warps=1, launch_pdl=True
    )
    return loss
