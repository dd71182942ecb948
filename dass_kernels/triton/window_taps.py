"""Attention over a few taps, for which a matrix product would compute mostly hidden scores.

A program holds all channels of a few frames, and loads one shifted tile for each tap. Backward
needs q, k, v, y and each frame's log-sum. It treats its frames first as queries and then as keys,
so it is one launch without atomics.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dass_kernels.gpu.arguments import Dropout
from dass_kernels.reference import window_attention as reference
from dass_kernels.triton.arguments import LAUNCH, ROWS, block, count_tiles, mask
from dass_kernels.triton.dropout import pair_factors
from dass_kernels.triton.tiles import inside, load_frames, load_tile, locate, loop_bound, store_tile

HARD = tl.constexpr(reference.HARD)
LOG2_E, SOFT_LOG2 = tl.constexpr(1.4426950408889634), tl.constexpr(-19.93157001)
RUN_TIME = (
    *("frames", "block", "before", "after", "kind", "lengths", "biases"),
    *("dilation", "seed", "offset", "threshold"),
)
_TILE_ELEMENTS = 1024


@triton.jit
def _scores(
    products: tl.tensor,
    biases: tl.tensor,
    video: tl.tensor,
    j: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    kind: tl.tensor,
) -> tl.tensor:
    """Base-2 scores for the keys j. Outside the video, those are zero keys."""
    real = (j >= 0) & (j < length)
    if biases is not None:
        products += tl.load(biases + video.to(tl.int64) * frames + j, real, other=0.0)
    return tl.where(real, products * LOG2_E, tl.where(kind == HARD, -float("inf"), SOFT_LOG2))


@triton.jit(do_not_specialize=RUN_TIME)
def attend_taps(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    y: tl.tensor,
    log_sums: tl.tensor,
    lengths: tl.tensor,
    biases: tl.tensor,
    frames: int,
    before: int,
    after: int,
    kind: int,
    scale: float,
    dilation: int,
    seed: tl.tensor,
    offset: int,
    threshold: int,
    keep_scale: float,
    D: tl.constexpr,
    DV: tl.constexpr,
    LAST: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    video, t, length = locate(lengths, frames, BLOCK_T)
    c = tl.arange(0, BLOCK_C)
    queries = load_tile(q, video, t, c, length, frames, D, LAST).to(tl.float32) * scale
    largest, total = tl.full((BLOCK_T,), -3e38, tl.float32), tl.zeros((BLOCK_T,), tl.float32)
    sums = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for tap in range(0, loop_bound(before + after)):
        j = t + (tap - before) * dilation
        keys = load_tile(k, video, j, c, length, frames, D, LAST).to(tl.float32)
        scores = _scores(tl.sum(queries * keys, 1), biases, video, j, length, frames, kind)
        top = tl.maximum(largest, scores)
        weights, shrink = tl.exp2(scores - top), tl.exp2(largest - top)
        total, largest = total * shrink + weights, top
        weights *= pair_factors(video, t, j, seed, offset, threshold, keep_scale)
        values = load_tile(v, video, j, c, length, frames, DV, LAST).to(tl.float32)
        sums = sums * shrink[:, None] + weights[:, None] * values
    # A query that sees no key gives zero.
    total = tl.where(total == 0, 1.0, total)
    result = tl.where(inside(t, c, length, DV), sums / total[:, None], 0.0)
    store_tile(y, result, video, t, c, frames, DV, LAST)
    log_sum = tl.where(t < length, largest + tl.log2(total), 0.0)
    tl.store(log_sums + video.to(tl.int64) * frames + t, log_sum, t < frames)


@triton.jit(do_not_specialize=RUN_TIME)
def tap_grads(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    y: tl.tensor,
    grad_y: tl.tensor,
    grad_q: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    log_sums: tl.tensor,
    lengths: tl.tensor,
    biases: tl.tensor,
    frames: int,
    before: int,
    after: int,
    kind: int,
    scale: float,
    dilation: int,
    seed: tl.tensor,
    offset: int,
    threshold: int,
    keep_scale: float,
    D: tl.constexpr,
    DV: tl.constexpr,
    LAST: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    video, own, length = locate(lengths, frames, BLOCK_T)
    c = tl.arange(0, BLOCK_C)
    for AS_KEYS in tl.static_range(2):
        sums = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        value_sums = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        for tap in range(0, loop_bound(before + after)):
            t = own - (tap - before) * dilation if AS_KEYS else own
            j = own if AS_KEYS else own + (tap - before) * dilation
            queries = load_tile(q, video, t, c, length, frames, D, LAST).to(tl.float32)
            keys = load_tile(k, video, j, c, length, frames, D, LAST).to(tl.float32)
            products = tl.sum(queries * scale * keys, 1)
            scores = _scores(products, biases, video, j, length, frames, kind)
            log_sum = load_frames(log_sums, video, tl.maximum(t, 0), length, frames)
            weights = tl.exp2(tl.where((t >= 0) & (t < length), scores - log_sum, -float("inf")))
            kept = weights * pair_factors(video, t, j, seed, offset, threshold, keep_scale)
            grad = load_tile(grad_y, video, t, c, length, frames, DV, LAST).to(tl.float32)
            values = load_tile(v, video, j, c, length, frames, DV, LAST).to(tl.float32)
            outputs = load_tile(y, video, t, c, length, frames, DV, LAST).to(tl.float32)
            rise = tl.sum(grad * (kept[:, None] * values - weights[:, None] * outputs), 1)
            sums += rise[:, None] * (queries if AS_KEYS else keys)
            if AS_KEYS:
                value_sums += kept[:, None] * grad
        sums = tl.where(inside(own, c, length, D), sums * scale, 0.0)
        store_tile(grad_k if AS_KEYS else grad_q, sums, video, own, c, frames, D, LAST)
        if AS_KEYS:
            value_sums = tl.where(inside(own, c, length, DV), value_sums, 0.0)
            store_tile(grad_v, value_sums, video, own, c, frames, DV, LAST)


def launch(
    kernel: Any,
    tensors: list[Tensor],
    channels_last: bool,
    lengths: Tensor | None,
    biases: Tensor | None,
    window: reference.Window,
    scale: float,
    dilation: int,
    dropout: Dropout,
) -> None:
    """`tensors` start with q, k and v, and are dense in one layout."""
    q, _, v = tensors[:3]
    columns = block(max(q.shape[1], v.shape[1]), _TILE_ELEMENTS)
    rows = min(ROWS, _TILE_ELEMENTS // columns)
    kernel[(count_tiles(q, rows),)](
        *tensors, lengths, biases, q.shape[2], *window[1:], scale, dilation, **mask(dropout),
        D=q.shape[1], DV=v.shape[1], LAST=channels_last, BLOCK_T=rows, BLOCK_C=columns, **LAUNCH,
    )  # fmt: skip
