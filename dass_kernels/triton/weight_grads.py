"""grad_weight[out, in, tap] = Σ_t dropout(x)[t + offset(tap), in] · grad[t, out], and the bias's.

One launch handles the same convolution of every layer. A program sums a piece of one tap over a
span of frames, in one pipelined loop. A last launch adds up the spans in order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dass_kernels.arguments import Taps
from dass_kernels.gpu.arguments import TILE, Dropout, Precision
from dass_kernels.triton.arguments import (
    LAUNCH,
    PRODUCT_ROWS,
    ROWS,
    block,
    ceil_div,
    dense,
    in_fours,
    mask,
    products,
)
from dass_kernels.triton.dropout import drop_keyed, frame_keys
from dass_kernels.triton.tiles import RUN_TIME, dot, load_tile, loop_bound, tap_offset, video_length

# These do not depend on the card, so that the order of the sums is the same on every card.
_WANTED_PROGRAMS, _MIN_SPAN = 1024, 512
_SUMMED = tl.constexpr(512)


class Sources(NamedTuple):
    """One convolution's input and its output's gradient, in the first layer."""

    x: Tensor
    grad: Tensor
    taps: Taps
    # The strides from one layer's tensors to the next layer's. Both are multiples of eight.
    x_stride: int = 0
    grad_stride: int = 0
    dilations: Tensor | None = None  # of each layer, on the device; they multiply the taps' offsets
    dropout: Dropout = Dropout()

    @property
    def size(self) -> int:
        return self.grad.shape[1] * (self.x.shape[1] * self.taps.size + 1)


_SIZES = ("videos", "span", "x_stride", "grad_stride", "layer_size", "partials", "dilations")


@triton.jit(do_not_specialize=(*RUN_TIME, *_SIZES))
def _weight_grads(
    x: tl.tensor,
    grad: tl.tensor,
    partials: tl.tensor,
    lengths: tl.tensor,
    dilations: tl.tensor,
    videos: int,
    frames: int,
    span: int,
    x_stride: tl.int64,
    grad_stride: tl.int64,
    layer_size: tl.int64,
    first: int,
    step: int,
    spread: int,
    seed: tl.tensor,
    offset: int,
    threshold: int,
    keep_scale: float,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    TAPS: tl.constexpr,
    X_LAST: tl.constexpr,
    GRAD_LAST: tl.constexpr,
    IN_FOURS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The grid is (pieces, splits, layers). The pieces after those of the taps sum the bias."""
    IN_TILES: tl.constexpr = (IN + BLOCK_IN - 1) // BLOCK_IN
    OUT_TILES: tl.constexpr = (OUT + BLOCK_OUT - 1) // BLOCK_OUT
    piece, layer = tl.program_id(0), tl.program_id(2)
    outs = piece % OUT_TILES * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    ins = piece // OUT_TILES % IN_TILES * BLOCK_IN + tl.arange(0, BLOCK_IN)
    tap = piece // (IN_TILES * OUT_TILES)
    # Dividing and multiplying tells the compiler that the tensors stay aligned.
    x += layer * (x_stride // 8) * 8
    grad += layer * (grad_stride // 8) * 8
    partials += (tl.program_id(1) * tl.num_programs(2) + layer) * layer_size
    shift = tap_offset(tap, first, step, spread, TAPS)
    if dilations is not None:
        shift *= tl.load(dilations + layer)

    spans, item = tl.cdiv(frames, span), tl.program_id(1)
    if tap < TAPS:
        sums = tl.zeros((BLOCK_IN, BLOCK_OUT), tl.float32)
        while item < videos * spans:
            video, begin = item // spans, item % spans * span
            length = video_length(lengths, video, frames)
            for start in range(0, loop_bound(tl.minimum(length - begin, span)), BLOCK_K):
                t = (begin + start) // BLOCK_K * BLOCK_K + tl.arange(0, BLOCK_K)
                right = load_tile(grad, video, t, outs, length, frames, OUT, GRAD_LAST)
                # Padding must add nothing: its gradient is zero, but zero times inf is NaN.
                if IN_FOURS:
                    tile = load_tile(x, video, t, ins, frames // 4 * 4, frames // 4 * 4, IN, X_LAST)
                    left = tl.where((t < length)[None, :], tl.trans(tile).to(tl.float32), 0.0)
                else:
                    source_length = length + tl.minimum(shift, 0)
                    tile = load_tile(x, video, t + shift, ins, source_length, frames, IN, X_LAST)
                    left = tl.trans(tile)
                if seed is not None:
                    keys = frame_keys(video, t, seed, offset)
                    left = drop_keyed(left, keys, ins, threshold, keep_scale, FRAMES_AXIS=1)
                sums = dot(left.to(right.dtype), right, sums, PRECISION)
            item += tl.num_programs(1)
        pointers = partials + (outs[None, :] * IN + ins[:, None]) * TAPS + tap
        tl.store(pointers, sums, (ins < IN)[:, None] & (outs < OUT)[None, :])
    else:
        totals = tl.zeros((BLOCK_K, BLOCK_OUT), tl.float32)
        while item < videos * spans:
            video, begin = item // spans, item % spans * span
            length = video_length(lengths, video, frames)
            for start in range(0, loop_bound(tl.minimum(length - begin, span)), BLOCK_K):
                t = begin + start + tl.arange(0, BLOCK_K)
                totals += load_tile(grad, video, t, outs, length, frames, OUT, GRAD_LAST).to(
                    tl.float32
                )
            item += tl.num_programs(1)
        tl.store(partials + OUT * IN * TAPS + outs, tl.sum(totals, 0), outs < OUT)


@triton.jit(do_not_specialize=("splits", "size"))
def _sum_splits(partials: tl.tensor, total: tl.tensor, splits: int, size: tl.int64) -> None:
    at = tl.program_id(0).to(tl.int64) * _SUMMED + tl.arange(0, _SUMMED)
    sums = tl.zeros((_SUMMED,), tl.float32)
    for first in range(0, loop_bound(splits), 4):
        split = (first + tl.arange(0, 4))[:, None]
        real = (split < splits) & (at < size)[None, :]
        sums += tl.sum(tl.load(partials + split * size + at[None, :], real, other=0.0), 0)
    tl.store(total + at, sums, at < size)


def weight_grads(
    convolutions: Sequence[Sources], layers: int, lengths: Tensor | None, precision: Precision
) -> Tensor:
    """The flat gradient: for each layer, each convolution's weight and then its bias."""
    like, layer_size = convolutions[0].x, sum(own.size for own in convolutions)
    videos, _, frames = like.shape
    total = like.new_empty(layers * layer_size, dtype=torch.float32)
    if like.numel() == 0:
        return total.zero_()
    programs = layers * sum(_tiles(own, precision)[0] for own in convolutions)
    wanted = max(1, min(round(_WANTED_PROGRAMS / programs), ceil_div(videos * frames, _MIN_SPAN)))
    # Each split gets one span of a video if there are enough splits, and otherwise whole videos.
    span = ceil_div(frames, TILE * ceil_div(wanted, videos)) * TILE
    splits = min(videos * ceil_div(frames, span), 2 * wanted)
    partials, start = total.new_empty(splits * len(total)), 0
    options = products(precision)
    options["BLOCK_K"] = min(options["BLOCK_K"], 32)
    for own in convolutions:
        (x, x_last), (grad, grad_last) = dense(own.x), dense(own.grad)
        (pieces, ins, outs), taps = _tiles(own, precision), own.taps
        _weight_grads[pieces, splits, layers](
            x, grad, partials[start:], lengths, own.dilations, videos, frames, span, own.x_stride,
            own.grad_stride, layer_size, taps.first, taps.step, taps.spread, **mask(own.dropout),
            IN=x.shape[1], OUT=grad.shape[1], TAPS=taps.size, X_LAST=x_last, GRAD_LAST=grad_last,
            IN_FOURS=in_fours(x, x_last, taps), BLOCK_IN=ins, BLOCK_OUT=outs, **options,
        )  # fmt: skip
        start += own.size
    grid = (ceil_div(len(total), _SUMMED.value),)
    _sum_splits[grid](partials, total, splits, len(total), **LAUNCH)
    return total


def _tiles(sources: Sources, precision: Precision) -> tuple[int, int, int]:
    """The number of pieces, and each piece's numbers of input and output channels."""
    ins, outs = sources.x.shape[1], sources.grad.shape[1]
    # In TF32, wgmma needs frames to be contiguous in both operands, and they are not. It still
    # wins for a first projection, whose input goes through registers anyway.
    is_tall = precision.dtype != torch.float32 or (precision.tf32 and ins >= 8 * max(outs, TILE))
    rows = block(ins, PRODUCT_ROWS if is_tall else ROWS)
    columns = block(outs, TILE if is_tall or precision.strict else 2 * TILE)
    return (
        (sources.taps.size * ceil_div(ins, rows) + 1) * ceil_div(outs, columns),
        rows,
        columns,
    )
