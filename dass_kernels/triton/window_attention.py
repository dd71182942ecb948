"""y[t] = Σ_j softmax_j(scale · q[t]·k[j]) · v[j], over a window of keys j for each frame t.

A program holds 16 frames by 32 channels of a result, and loops over the keys (or the queries) 64 at
a time, with an online softmax in base 2. Backward needs q, k, v, y and each frame's log-sum. It
recomputes the weights once for the queries and once for the keys, so it needs no atomics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import Precision
from dass_kernels.reference import window_attention as reference
from dass_kernels.reference.window_attention import Window
from dass_kernels.triton.arguments import LAUNCH, arranged, ceil_div, count_tiles, on_tensor_cores
from dass_kernels.triton.tiles import (
    dot,
    inside,
    load_frames,
    load_tile,
    locate,
    loop_bound,
    store_tile,
)

BLOCK_T, STEP, BLOCK_N = tl.constexpr(16), tl.constexpr(64), tl.constexpr(32)
HARD, RELEASED = tl.constexpr(reference.HARD), tl.constexpr(reference.RELEASED)
LOG2_E, SOFT_LOG2 = tl.constexpr(1.4426950408889634), tl.constexpr(-19.93157001)
RUN_TIME = ("frames", "block", "before", "after", "kind", "lengths", "biases")


@triton.jit
def _pairs(
    left: tl.tensor,
    right: tl.tensor,
    video: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    C: tl.constexpr,
    LAST: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """left[row] · right[column], for every pair of frames."""
    sums = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for first in range(0, C, BLOCK_N):
        c = first + tl.arange(0, BLOCK_N)
        own = load_tile(left, video, rows, c, length, frames, C, LAST)
        other = load_tile(right, video, columns, c, length, frames, C, LAST)
        sums = dot(own, tl.trans(other), sums, PRECISION)
    return sums


@triton.jit
def _key_biases(
    biases: tl.tensor, video: tl.tensor, j: tl.tensor, length: tl.tensor, frames: tl.tensor
) -> tl.tensor:
    values = tl.zeros(j.shape, tl.float32)
    if biases is not None:
        values = load_frames(biases, video, j, length, frames) * LOG2_E
    return values


@triton.jit
def _masked(
    scores: tl.tensor,
    bias: tl.tensor,
    t: tl.tensor,
    j: tl.tensor,
    length: tl.tensor,
    window: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """The masked scores of queries t for keys j, and which of those keys add their value."""
    block, before, after, kind = window
    start = t // block * block
    candidate = (j >= start - before) & (j < start + after) & (j < length) & (t < length)
    low = tl.where(kind <= RELEASED, start, t) - before
    high = tl.where(kind <= RELEASED, start + after - kind, t + before)
    allowed = candidate & (j >= low) & (j < high)
    hidden = tl.where(candidate, scores + SOFT_LOG2, -float("inf"))
    return tl.where(allowed, scores + bias, hidden), allowed


@triton.jit
def _keys_of(t: tl.tensor, length: tl.tensor, window: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The first key that a tile of queries attends to, and the number of such keys."""
    block, before, after, _ = window
    first = tl.maximum(tl.min(t) // block * block - before, 0)
    end = tl.minimum(tl.max(t) // block * block + after, length)
    return first, tl.where(tl.min(t) < length, end - first, 0)


@triton.jit(do_not_specialize=RUN_TIME)
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    y: tl.tensor,
    log_sums: tl.tensor,
    lengths: tl.tensor,
    biases: tl.tensor,
    frames: int,
    block: int,
    before: int,
    after: int,
    kind: int,
    scale: float,
    D: tl.constexpr,
    DV: tl.constexpr,
    LAST: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    video, t, length = locate(lengths, frames, BLOCK_T)
    c = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    window = (block, before, after, kind)
    # Under a soft mask, each candidate outside the video is a zero key that still counts.
    start = t // block * block
    outside = tl.maximum(before - start, 0) + tl.maximum(start + after - length, 0)
    total = tl.where(kind == HARD, 0, outside).to(tl.float32)
    largest = tl.where(total > 0, SOFT_LOG2, -3e38)
    sums = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    first, count = _keys_of(t, length, window)
    for done in range(0, loop_bound(count), STEP):
        j = first + done + tl.arange(0, STEP)
        scores = _pairs(q, k, video, t, j, length, frames, D, LAST, PRECISION) * (scale * LOG2_E)
        bias = _key_biases(biases, video, j, length, frames)[None, :]
        scores, allowed = _masked(scores, bias, t[:, None], j[None, :], length, window)
        top = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - top[:, None]), tl.exp2(largest - top)
        total, largest = total * shrink + tl.sum(weights, 1), top
        values = load_tile(v, video, j, c, length, frames, DV, LAST)
        weights = tl.where(allowed, weights, 0.0).to(values.dtype)
        sums = dot(weights, values, sums * shrink[:, None], PRECISION)
    result = tl.where(inside(t, c, length, DV), sums / total[:, None], 0.0)
    store_tile(y, result, video, t, c, frames, DV, LAST)
    if tl.program_id(1) == 0:
        log_sum = tl.where(t < length, largest + tl.log2(total), 0.0)
        tl.store(log_sums + video.to(tl.int64) * frames + t, log_sum, t < frames)


@triton.jit(do_not_specialize=RUN_TIME)
def query_grads(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    y: tl.tensor,
    grad_y: tl.tensor,
    grad_q: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    lengths: tl.tensor,
    biases: tl.tensor,
    frames: int,
    block: int,
    before: int,
    after: int,
    kind: int,
    scale: float,
    D: tl.constexpr,
    DV: tl.constexpr,
    LAST: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The queries' gradient. Given y, it first stores each frame's mean term, grad_y · y."""
    video, t, length = locate(lengths, frames, BLOCK_T)
    window = (block, before, after, kind)
    if y is None:
        mean = load_frames(means, video, t, length, frames)
    else:
        mean = tl.zeros((BLOCK_T,), tl.float32)
        for channel in range(0, DV, BLOCK_N):
            n = channel + tl.arange(0, BLOCK_N)
            own = load_tile(y, video, t, n, length, frames, DV, LAST).to(tl.float32)
            grad = load_tile(grad_y, video, t, n, length, frames, DV, LAST).to(tl.float32)
            mean += tl.sum(own * grad, 1)
        if tl.program_id(1) == 0:
            tl.store(means + video.to(tl.int64) * frames + t, mean, t < frames)
    log_sum = load_frames(log_sums, video, t, length, frames)

    c = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    first, count = _keys_of(t, length, window)
    for done in range(0, loop_bound(count), STEP):
        j = first + done + tl.arange(0, STEP)
        scores = _pairs(q, k, video, t, j, length, frames, D, LAST, PRECISION) * (scale * LOG2_E)
        bias = _key_biases(biases, video, j, length, frames)[None, :]
        scores, allowed = _masked(scores, bias, t[:, None], j[None, :], length, window)
        grads = _pairs(grad_y, v, video, t, j, length, frames, DV, LAST, PRECISION)
        rise = tl.where(allowed, grads, 0.0) - mean[:, None]
        keys = load_tile(k, video, j, c, length, frames, D, LAST)
        sums = dot(
            (tl.exp2(scores - log_sum[:, None]) * rise).to(keys.dtype), keys, sums, PRECISION
        )
    result = tl.where(inside(t, c, length, D), sums * scale, 0.0)
    store_tile(grad_q, result, video, t, c, frames, D, LAST)


@triton.jit(do_not_specialize=RUN_TIME)
def key_grads(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad_y: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    lengths: tl.tensor,
    biases: tl.tensor,
    frames: int,
    block: int,
    before: int,
    after: int,
    kind: int,
    scale: float,
    D: tl.constexpr,
    DV: tl.constexpr,
    LAST: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # This loop keeps two sums, so a longer step or pipelining would spill registers.
    QUERIES: tl.constexpr = STEP // 2 if q.dtype.element_ty == tl.float32 or not LAST else STEP
    video, j, length = locate(lengths, frames, BLOCK_T)
    c = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    window = (block, before, after, kind)
    key_sums = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    value_sums = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    first = tl.cdiv(tl.maximum(tl.min(j) - after + 1, 0), block) * block
    end = tl.minimum((tl.max(j) + before) // block * block + block, length)
    count = tl.where(tl.min(j) < length, end - first, 0)
    for done in tl.range(0, loop_bound(count), QUERIES, num_stages=1):
        t = first + done + tl.arange(0, QUERIES)
        at = video.to(tl.int64) * frames + t
        scores = _pairs(k, q, video, j, t, length, frames, D, LAST, PRECISION) * (scale * LOG2_E)
        bias = _key_biases(biases, video, j, length, frames)[:, None]
        scores, allowed = _masked(scores, bias, t[None, :], j[:, None], length, window)
        weights = tl.exp2(scores - tl.load(log_sums + at, t < length, other=0.0)[None, :])
        grad = load_tile(grad_y, video, t, c, length, frames, DV, LAST)
        value_sums = dot(
            tl.where(allowed, weights, 0.0).to(grad.dtype), grad, value_sums, PRECISION
        )
        grads = _pairs(v, grad_y, video, j, t, length, frames, DV, LAST, PRECISION)
        rise = tl.where(allowed, grads, 0.0) - tl.load(means + at, t < length, other=0.0)[None, :]
        queries = load_tile(q, video, t, c, length, frames, D, LAST)
        key_sums = dot((weights * rise).to(queries.dtype), queries, key_sums, PRECISION)
    key_sums = tl.where(inside(j, c, length, D), key_sums * scale, 0.0)
    store_tile(grad_k, key_sums, video, j, c, frames, D, LAST)
    value_sums = tl.where(inside(j, c, length, DV), value_sums, 0.0)
    store_tile(grad_v, value_sums, video, j, c, frames, DV, LAST)


def _launch(
    kernel: Any,
    tensors: list[Tensor],
    channels: int,
    channels_last: bool,
    lengths: Tensor | None,
    biases: Tensor | None,
    window: Window,
    scale: float,
    precision: Precision,
) -> None:
    """`tensors` start with q, k and v, and are dense in one layout."""
    q, _, v = tensors[:3]
    tiles, columns = count_tiles(q, BLOCK_T.value), ceil_div(channels, BLOCK_N.value)
    kernel[tiles, columns](
        *tensors, lengths, biases, q.shape[2], *window, scale, D=q.shape[1], DV=v.shape[1],
        LAST=channels_last, PRECISION=on_tensor_cores(precision), num_stages=2, **LAUNCH,
    )  # fmt: skip


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    biases: Tensor | None,
    window: list[int],
    scale: float,
) -> tuple[Tensor, Tensor]:
    y, log_sums = layout.empty_like(v), q.new_empty((q.shape[0], q.shape[2]), dtype=torch.float32)
    if y.numel() > 0:
        last = layout.is_channels_last(y)
        options = (last, lengths, biases, Window(*window), scale, Precision.of_matmul(q.dtype))
        inputs = [arranged(tensor, last) for tensor in (q, k, v)]
        _launch(attend, [*inputs, y, log_sums], v.shape[1], *options)
    return y, log_sums


def backward(
    grad_y: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    log_sums: Tensor,
    lengths: Tensor | None,
    biases: Tensor | None,
    window: list[int],
    scale: float,
) -> tuple[Tensor, ...]:
    last, originals = layout.is_channels_last(v), (q, k, v)
    grads = grad_q, grad_k, grad_v = [layout.empty(tensor, last) for tensor in originals]
    if y.numel() > 0:
        options = (last, lengths, biases, Window(*window), scale, Precision.of_matmul(q.dtype))
        q, k, v, y, grad_y = (arranged(tensor, last) for tensor in (q, k, v, y, grad_y))
        sums = [log_sums.contiguous(), log_sums.new_empty(log_sums.shape)]
        _launch(query_grads, [q, k, v, y, grad_y, grad_q, *sums], q.shape[1], *options)
        widest = max(q.shape[1], v.shape[1])
        _launch(key_grads, [q, k, v, grad_y, grad_k, grad_v, *sums], widest, *options)
    return tuple(
        grad if layout.is_channels_last(like) == last else layout.empty_like(like).copy_(grad)
        for grad, like in zip(grads, originals, strict=True)
    )
