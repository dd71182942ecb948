"""y[span] = the maximum of x over the span's clips, on channels-last tensors.

In forward, a program keeps a running maximum for each start in its block, and saves each maximum's
position in its span as a byte. In backward, a program owns a block of clips and visits the spans
that cover them, so it needs no atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dass_kernels import layout
from dass_kernels.reference.span_max_pool import count_spans
from dass_kernels.triton.arguments import LAUNCH, arranged, ceil_div
from dass_kernels.triton.tiles import loop_bound

_CLIPS, _CHANNELS = 32, 64
_RUN_TIME = ["clips", "spans", "dense", "lengths"]


@triton.jit
def _real_clips(lengths: tl.tensor, video: tl.tensor, clips: int) -> tl.tensor:
    length = clips
    if lengths is not None:
        length = tl.minimum(tl.load(lengths + video), clips).to(tl.int32)
    return length


@triton.jit(do_not_specialize=_RUN_TIME)
def _pool_spans(
    x: tl.tensor,
    y: tl.tensor,
    winners: tl.tensor,
    lengths: tl.tensor,
    clips: int,
    spans: int,
    dense: int,
    C: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    video = tl.program_id(0).to(tl.int64)
    start = (tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T))[:, None]
    c = (tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    length = _real_clips(lengths, video, clips)
    best = tl.full((BLOCK_T, BLOCK_N), float("-inf"), tl.float32)
    winner = tl.zeros((BLOCK_T, BLOCK_N), tl.int32)
    stride, first = tl.full((), 1, tl.int32), tl.full((), 0, tl.int32)
    for size in range(1, loop_bound(clips + 1)):
        stride = tl.where(size > dense * stride, 2 * stride, stride)
        aligned, real = (start % stride == 0) & (c < C), start + size <= length
        value = tl.load(x + (video * clips + start + size - 1) * C + c, aligned & real, other=0)
        value = value.to(tl.float32)
        # The first of equal values wins, and so does the first NaN.
        wins = ((value > best) | (value != value)) & (best == best)
        best, winner = tl.where(wins, value, best), tl.where(wins, size - 1, winner)
        if size % stride == 0:
            at, kept = (video * spans + first + start // stride) * C + c, start + size <= clips
            tl.store(y + at, tl.where(real, best, 0).to(y.dtype.element_ty), aligned & kept)
            if winners is not None:
                tl.store(winners + at, winner.to(tl.uint8), aligned & kept)
            first += (clips - size) // stride + 1


@triton.jit(do_not_specialize=_RUN_TIME)
def _unpool_spans(
    grad_y: tl.tensor,
    winners: tl.tensor,
    grad_x: tl.tensor,
    lengths: tl.tensor,
    clips: int,
    spans: int,
    dense: int,
    C: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    video, low = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_T
    t = (low + tl.arange(0, BLOCK_T))[:, None]
    c = (tl.program_id(2) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    length = _real_clips(lengths, video, clips)
    total = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    stride, first = tl.full((), 1, tl.int32), tl.full((), 0, tl.int32)
    for size in range(1, loop_bound(length + 1)):
        stride = tl.where(size > dense * stride, 2 * stride, stride)
        if size % stride == 0:
            earliest = (tl.maximum(low - size + 1, 0) + stride - 1) // stride
            latest = tl.minimum(low + BLOCK_T - 1, length - size) // stride
            for index in range(loop_bound(earliest), loop_bound(latest + 1)):
                at = (video * spans + first + index) * C + c
                clip = index * stride + tl.load(winners + at, c < C, other=0).to(tl.int32)
                grad = tl.load(grad_y + at, c < C, other=0).to(tl.float32)
                total += tl.where(t == clip, grad, 0)
            first += (clips - size) // stride + 1
    total = total.to(grad_x.dtype.element_ty)
    tl.store(grad_x + (video * clips + t) * C + c, total, (t < clips) & (c < C))


def _grid(x: Tensor) -> tuple[int, int, int]:
    return x.shape[0], ceil_div(x.shape[2], _CLIPS), ceil_div(x.shape[1], _CHANNELS)


def forward(x: Tensor, lengths: Tensor | None, dense: int, training: bool) -> tuple[Tensor, Tensor]:
    y = layout.empty_spans(x, count_spans(x.shape[2], dense))
    winners = x.new_empty(y.mT.shape if training else 0, dtype=torch.uint8)
    if y.numel() > 0:
        _pool_spans[_grid(x)](
            arranged(x, True), y, winners if training else None, lengths, x.shape[2], y.shape[2],
            dense, C=x.shape[1], BLOCK_T=_CLIPS, BLOCK_N=_CHANNELS, **LAUNCH,
        )  # fmt: skip
    return y, winners


def backward(
    grad_y: Tensor, winners: Tensor, lengths: Tensor | None, clips: int, dense: int
) -> Tensor:
    grad_x = layout.empty_spans(grad_y, clips)
    if grad_x.numel() > 0:
        _unpool_spans[_grid(grad_x)](
            arranged(grad_y, True), winners.contiguous(), grad_x, lengths, clips, grad_y.shape[2],
            dense, C=grad_x.shape[1], BLOCK_T=_CLIPS, BLOCK_N=_CHANNELS, **LAUNCH,
        )  # fmt: skip
    return grad_x
