"""y[t] = Σ_j softmax_j(scale · q[t]·k[j]) · v[j], over a window of keys j for each frame t.

A program holds 16 frames by 32 channels of a result, and loops over the keys (or the queries) 64 at
a time, with an online softmax in base 2. Backward needs q, k, v, y and each frame's log-sum. It
recomputes the weights once for the queries and once for the keys, so it needs no atomics.

With a dilation, a tile holds frames of one class. `t` and `j` count within the class, and `_frames`
gives their places in the video.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import Dropout, Precision
from dass_kernels.reference import window_attention as reference
from dass_kernels.reference.window_attention import Window
from dass_kernels.triton import window_taps
from dass_kernels.triton.arguments import LAUNCH, arranged, ceil_div, mask, on_tensor_cores
from dass_kernels.triton.dropout import drop_keyed, frame_keys
from dass_kernels.triton.tiles import (
    dot,
    inside,
    load_frames,
    load_tile,
    locate,
    loop_bound,
    store_tile,
    video_length,
)
from dass_kernels.triton.window_taps import HARD, LOG2_E, RUN_TIME, SOFT_LOG2

BLOCK_T, STEP, BLOCK_N = tl.constexpr(16), tl.constexpr(64), tl.constexpr(32)
RELEASED, CORRECTED = tl.constexpr(reference.RELEASED), tl.constexpr(reference.CORRECTED)


@triton.jit
def _locate(lengths: tl.tensor, frames: tl.tensor, dilation: tl.tensor) -> tl.tuple:
    """A tile's video, indices and first frame of its class, and the class's and video's lengths."""
    if dilation is None:
        video, t, length = locate(lengths, frames, BLOCK_T)
        residue, count = 0, length
    else:
        index, t, _ = locate(None, tl.cdiv(frames, dilation), BLOCK_T)
        video, residue = index // dilation, index % dilation
        length = video_length(lengths, video, frames)
        count = (length - residue + dilation - 1) // dilation
    return video, t, residue, count, length


@triton.jit
def _frames(t: tl.tensor, residue: tl.tensor, dilation: tl.tensor) -> tl.tensor:
    if dilation is not None:
        t = t * dilation + residue
    return t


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
    low = tl.where(kind == CORRECTED, t, start) - before
    high = tl.where(kind == CORRECTED, t + before, start + after - (kind == RELEASED).to(tl.int32))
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
    dilation: int | None = None,
    seed: tl.tensor = None,
    offset: int = 0,
    threshold: int = 0,
    keep_scale: float = 1.0,
) -> None:
    video, t, residue, size, length = _locate(lengths, frames, dilation)
    rows = _frames(t, residue, dilation)
    c = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    window = (block, before, after, kind)
    # Under a soft mask, each candidate outside the video is a zero key that still counts.
    start = t // block * block
    outside = tl.maximum(before - start, 0) + tl.maximum(start + after - size, 0)
    total = tl.where(kind == HARD, 0, outside).to(tl.float32)
    largest = tl.where(total > 0, SOFT_LOG2, -3e38)
    sums = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    first, count = _keys_of(t, size, window)
    for done in range(0, loop_bound(count), STEP):
        j = first + done + tl.arange(0, STEP)
        columns = _frames(j, residue, dilation)
        scores = _pairs(q, k, video, rows, columns, length, frames, D, LAST, PRECISION)
        scores *= scale * LOG2_E
        bias = _key_biases(biases, video, columns, length, frames)[None, :]
        scores, allowed = _masked(scores, bias, t[:, None], j[None, :], size, window)
        top = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - top[:, None]), tl.exp2(largest - top)
        total, largest = total * shrink + tl.sum(weights, 1), top
        values = load_tile(v, video, columns, c, length, frames, DV, LAST)
        if seed is not None:
            keys = frame_keys(video, rows, seed, offset)
            weights = drop_keyed(weights, keys, columns, threshold, keep_scale)
        weights = tl.where(allowed, weights, 0.0).to(values.dtype)
        sums = dot(weights, values, sums * shrink[:, None], PRECISION)
    # A query that sees no key gives zero.
    total = tl.where(total == 0, 1.0, total)
    result = tl.where(inside(t, c, size, DV), sums / total[:, None], 0.0)
    store_tile(y, result, video, rows, c, frames, DV, LAST)
    if tl.program_id(1) == 0:
        log_sum = tl.where(t < size, largest + tl.log2(total), 0.0)
        tl.store(log_sums + video.to(tl.int64) * frames + rows, log_sum, rows < frames)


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
    dilation: int | None = None,
    seed: tl.tensor = None,
    offset: int = 0,
    threshold: int = 0,
    keep_scale: float = 1.0,
) -> None:
    """The queries' gradient. Given y, it first stores each frame's mean term, grad_y · y."""
    video, t, residue, size, length = _locate(lengths, frames, dilation)
    rows = _frames(t, residue, dilation)
    window = (block, before, after, kind)
    if y is None:
        mean = load_frames(means, video, rows, length, frames)
    else:
        mean = tl.zeros((BLOCK_T,), tl.float32)
        for channel in range(0, DV, BLOCK_N):
            n = channel + tl.arange(0, BLOCK_N)
            own = load_tile(y, video, rows, n, length, frames, DV, LAST).to(tl.float32)
            grad = load_tile(grad_y, video, rows, n, length, frames, DV, LAST).to(tl.float32)
            mean += tl.sum(own * grad, 1)
        if tl.program_id(1) == 0:
            tl.store(means + video.to(tl.int64) * frames + rows, mean, rows < frames)
    log_sum = load_frames(log_sums, video, rows, length, frames)

    c = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    first, count = _keys_of(t, size, window)
    # With these, a whole step would spill registers.
    KEYS: tl.constexpr = STEP if seed is None and dilation is None else STEP // 2
    for done in range(0, loop_bound(count), KEYS):
        j = first + done + tl.arange(0, KEYS)
        columns = _frames(j, residue, dilation)
        scores = _pairs(q, k, video, rows, columns, length, frames, D, LAST, PRECISION)
        scores *= scale * LOG2_E
        bias = _key_biases(biases, video, columns, length, frames)[None, :]
        scores, allowed = _masked(scores, bias, t[:, None], j[None, :], size, window)
        grads = _pairs(grad_y, v, video, rows, columns, length, frames, DV, LAST, PRECISION)
        if seed is not None:
            hashes = frame_keys(video, rows, seed, offset)
            grads = drop_keyed(grads, hashes, columns, threshold, keep_scale)
        rise = tl.where(allowed, grads, 0.0) - mean[:, None]
        keys = load_tile(k, video, columns, c, length, frames, D, LAST)
        sums = dot(
            (tl.exp2(scores - log_sum[:, None]) * rise).to(keys.dtype), keys, sums, PRECISION
        )
    result = tl.where(inside(t, c, size, D), sums * scale, 0.0)
    store_tile(grad_q, result, video, rows, c, frames, D, LAST)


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
    dilation: int | None = None,
    seed: tl.tensor = None,
    offset: int = 0,
    threshold: int = 0,
    keep_scale: float = 1.0,
) -> None:
    # This loop keeps two sums, so a longer step or pipelining would spill registers.
    QUERIES: tl.constexpr = STEP // 2 if q.dtype.element_ty == tl.float32 or not LAST else STEP
    video, j, residue, size, length = _locate(lengths, frames, dilation)
    columns = _frames(j, residue, dilation)
    c = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    window = (block, before, after, kind)
    key_sums = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    value_sums = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    first = tl.cdiv(tl.maximum(tl.min(j) - after + 1, 0), block) * block
    end = tl.minimum((tl.max(j) + before) // block * block + block, size)
    count = tl.where(tl.min(j) < size, end - first, 0)
    for done in tl.range(0, loop_bound(count), QUERIES, num_stages=1):
        t = first + done + tl.arange(0, QUERIES)
        rows = _frames(t, residue, dilation)
        at = video.to(tl.int64) * frames + rows
        scores = _pairs(k, q, video, columns, rows, length, frames, D, LAST, PRECISION)
        scores *= scale * LOG2_E
        bias = _key_biases(biases, video, columns, length, frames)[:, None]
        scores, allowed = _masked(scores, bias, t[None, :], j[:, None], size, window)
        weights = tl.exp2(scores - tl.load(log_sums + at, t < size, other=0.0)[None, :])
        grad = load_tile(grad_y, video, rows, c, length, frames, DV, LAST)
        kept = tl.where(allowed, weights, 0.0)
        if seed is not None:
            hashes = frame_keys(video, rows, seed, offset)
            kept = drop_keyed(kept, hashes, columns, threshold, keep_scale, 1)
        value_sums = dot(kept.to(grad.dtype), grad, value_sums, PRECISION)
        grads = _pairs(v, grad_y, video, columns, rows, length, frames, DV, LAST, PRECISION)
        if seed is not None:
            grads = drop_keyed(grads, hashes, columns, threshold, keep_scale, 1)
        rise = tl.where(allowed, grads, 0.0) - tl.load(means + at, t < size, other=0.0)[None, :]
        queries = load_tile(q, video, rows, c, length, frames, D, LAST)
        key_sums = dot((weights * rise).to(queries.dtype), queries, key_sums, PRECISION)
    key_sums = tl.where(inside(j, c, size, D), key_sums * scale, 0.0)
    store_tile(grad_k, key_sums, video, columns, c, frames, D, LAST)
    value_sums = tl.where(inside(j, c, size, DV), value_sums, 0.0)
    store_tile(grad_v, value_sums, video, columns, c, frames, DV, LAST)


def _launch(
    kernel: Any,
    tensors: list[Tensor],
    channels: int,
    channels_last: bool,
    lengths: Tensor | None,
    biases: Tensor | None,
    window: Window,
    scale: float,
    dilation: int,
    dropout: Dropout,
) -> None:
    """`tensors` start with q, k and v, and are dense in one layout."""
    q, _, v = tensors[:3]
    videos, width, frames = q.shape
    # Any dilation from the number of frames on leaves each frame alone in its class.
    classes = min(dilation, frames)
    tiles = videos * classes * ceil_div(ceil_div(frames, classes), BLOCK_T.value)
    kernel[tiles, ceil_div(channels, BLOCK_N.value)](
        *tensors, lengths, biases, frames, *window, scale, D=width, DV=v.shape[1],
        LAST=channels_last, PRECISION=on_tensor_cores(Precision.of_matmul(q.dtype)),
        dilation=classes if dilation > 1 else None, **mask(dropout), num_stages=2, **LAUNCH,
    )  # fmt: skip


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    biases: Tensor | None,
    window: list[int],
    scale: float,
    dilation: int,
    seed: Tensor | None,
    rate: float,
) -> tuple[Tensor, Tensor]:
    y, log_sums = layout.empty_like(v), q.new_empty((q.shape[0], q.shape[2]), dtype=torch.float32)
    if y.numel() > 0:
        last = layout.is_channels_last(y)
        options = (last, lengths, biases, Window(*window), scale, dilation, Dropout.of(rate, seed))
        inputs = [arranged(tensor, last) for tensor in (q, k, v)]
        if Window(*window).has_few_taps(max(q.shape[1], v.shape[1])):
            window_taps.launch(window_taps.attend_taps, [*inputs, y, log_sums], *options)
        else:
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
    dilation: int,
    seed: Tensor | None,
    rate: float,
) -> tuple[Tensor, ...]:
    last, originals = layout.is_channels_last(v), (q, k, v)
    grads = grad_q, grad_k, grad_v = [layout.empty(tensor, last) for tensor in originals]
    if y.numel() > 0:
        options = (last, lengths, biases, Window(*window), scale, dilation, Dropout.of(rate, seed))
        q, k, v, y, grad_y = (arranged(tensor, last) for tensor in (q, k, v, y, grad_y))
        widest, log_sums = max(q.shape[1], v.shape[1]), log_sums.contiguous()
        if Window(*window).has_few_taps(widest):
            tensors = [q, k, v, y, grad_y, *grads, log_sums]
            window_taps.launch(window_taps.tap_grads, tensors, *options)
        else:
            sums = [log_sums, log_sums.new_empty(log_sums.shape)]
            _launch(query_grads, [q, k, v, y, grad_y, grad_q, *sums], q.shape[1], *options)
            _launch(key_grads, [q, k, v, grad_y, grad_k, grad_v, *sums], widest, *options)
    return tuple(
        grad if layout.is_channels_last(like) == last else layout.empty_like(like).copy_(grad)
        for grad, like in zip(grads, originals, strict=True)
    )
