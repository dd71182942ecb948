"""A layer's tail, with each part optional, and one program per tile:

    v = norm(x) · weight + bias      s = residual + dropout(activation(v))      y = post(s) · mask

A gate multiplies the activation of v's first half by the sigmoid of its second half. Backward
computes v, s and the dropout mask again. norms.py has the launches that a norm adds.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dass_kernels import layout
from dass_kernels.arguments import TailPass
from dass_kernels.gpu.arguments import TILE, Dropout
from dass_kernels.reference.activation import NAMES
from dass_kernels.reference.conv_block import NORMS
from dass_kernels.triton import norms
from dass_kernels.triton.activation import activate, activation_grad
from dass_kernels.triton.arguments import LAUNCH, block, ceil_div, count_tiles, dense, mask
from dass_kernels.triton.dropout import drop
from dass_kernels.triton.norms import (
    TAIL_RUN_TIME,
    load_channels,
    measure_frames,
    normalised,
    store_sums,
)
from dass_kernels.triton.tiles import inside, load_frames, load_tile, locate, store_tile

_SIGMOID = tl.constexpr(NAMES.index("sigmoid"))


@triton.jit
def _affine(
    n: tl.tensor, weight: tl.tensor, bias: tl.tensor, c: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    if weight is not None:
        n *= load_channels(weight, c, C)
    if bias is not None:
        n += load_channels(bias, c, C)
    return n


@triton.jit
def _store_grad(
    grad_v: tl.tensor,
    tile_sums: tl.tensor,
    weight: tl.tensor,
    tiles: tl.tuple,
    place: tl.tuple,
    c: tl.tensor,
    C: tl.constexpr,
    LAST: tl.constexpr,
    FIXED: tl.constexpr,
) -> None:
    """`tiles` is (v's gradient, n, its factors). With `FIXED` moments, this stores x's gradient."""
    video, t, length, frames = place
    grad, n, factor = tiles
    real = inside(t, c, length, C)
    if tile_sums is not None:
        grad = tl.where(real, grad, 0.0)
        store_sums(tile_sums, grad * n, grad, c, C)
    if FIXED:
        grad = _affine(grad * factor, weight, None, c, C)
    store_tile(grad_v, tl.where(real, grad, 0.0), video, t, c, frames, C, LAST)


@triton.jit(do_not_specialize=TAIL_RUN_TIME)
def _tail(
    x: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    grad_v: tl.tensor,
    grad_residual: tl.tensor,
    tile_sums: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    moments: tl.tensor,
    frame_mask: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    eps: float,
    slope: float,
    post_slope: float,
    seed: tl.tensor,
    offset: int,
    threshold: int,
    keep_scale: float,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
    X_LAST: tl.constexpr,
    RESIDUAL_LAST: tl.constexpr,
    Y_LAST: tl.constexpr,
    NORM: tl.constexpr,
    POOLED: tl.constexpr,
    FIXED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CHANNEL_DROPOUT: tl.constexpr,
    POST: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Given `grad_v`, this is the backward pass, and reads its gradient from y.

    A program takes `SPAN` of the `WIDTH` channels of y.
    """
    video, t, length = locate(lengths, frames)
    place = (video, t, length, frames)
    centre, row_factor = measure_frames(x, place, eps, C, X_LAST, NORM, BLOCK_N)
    norm = (moments, eps, centre, row_factor)
    # Whole channels are dropped by giving every frame the first frame's key.
    keyed = t * 0 if CHANNEL_DROPOUT else t
    for start in range(0, SPAN, BLOCK_N):
        c = tl.program_id(1) * SPAN + start + tl.arange(0, BLOCK_N)
        if x is not None:
            n, factor = normalised(x, place, c, norm, C, X_LAST, NORM, POOLED)
            v = _affine(n, weight, bias, c, C)
            value = v
            if ACTIVATION >= 0:
                value = activate(v, slope, ACTIVATION)
            s = value
            if WIDTH < C:
                gate_n, gate_factor = normalised(x, place, c + WIDTH, norm, C, X_LAST, NORM, POOLED)
                gate_v = _affine(gate_n, weight, bias, c + WIDTH, C)
                gate = activate(gate_v, slope, _SIGMOID)
                s *= gate
            s = drop(s, video, keyed, c, seed, offset, threshold, keep_scale)
            if residual is not None:
                added = load_tile(residual, video, t, c, length, frames, WIDTH, RESIDUAL_LAST)
                s += added.to(tl.float32)
        if grad_v is None:
            tile = s
            if POST >= 0:
                tile = activate(s, post_slope, POST)
        else:
            tile = load_tile(y, video, t, c, length, frames, WIDTH, Y_LAST).to(tl.float32)
        if frame_mask is not None:
            tile *= load_frames(frame_mask, video, t, length, frames)[:, None]
        if grad_v is not None and POST >= 0:
            tile = activation_grad(s, tile, post_slope, POST)
        tile = tl.where(inside(t, c, length, WIDTH), tile, 0.0)
        if grad_v is None:
            store_tile(y, tile, video, t, c, frames, WIDTH, Y_LAST)
        else:
            if grad_residual is not None:
                store_tile(grad_residual, tile, video, t, c, frames, WIDTH, Y_LAST)
            tile = drop(tile, video, keyed, c, seed, offset, threshold, keep_scale)
            if x is None:
                n, factor = tile, tile
            if WIDTH < C:
                own = (activation_grad(gate_v, tile * value, slope, _SIGMOID), gate_n, gate_factor)
                _store_grad(grad_v, tile_sums, weight, own, place, c + WIDTH, C, X_LAST, FIXED)
                tile *= gate
                if WIDTH % BLOCK_N != 0:
                    # These columns are past the first half, and must not overwrite the second.
                    c = tl.where(c < WIDTH, c, C)
            if ACTIVATION >= 0:
                tile = activation_grad(v, tile, slope, ACTIVATION)
            _store_grad(grad_v, tile_sums, weight, (tile, n, factor), place, c, C, X_LAST, FIXED)


def _programs(
    like: Tensor, channels: int, tail: TailPass
) -> tuple[tuple[int, int], dict[str, Any]]:
    """The grid, and the options that all launches share."""
    # A norm or a gate holds more tiles at once, and wider ones would spill registers.
    columns = block(channels, TILE >> (tail.gated + (tail.norm >= 0)))
    whole_frames = tail.norm >= 0 and not tail.has_moments
    span = ceil_div(channels, columns) * columns if whole_frames else columns
    pooled = not (tail.measures and NORMS[tail.norm] == "instance")
    options = {"NORM": tail.norm, "POOLED": pooled, "SPAN": span, "BLOCK_N": columns, **LAUNCH}
    return (count_tiles(like), ceil_div(channels, span)), options


def _launch(
    tail: TailPass,
    x: Tensor | None,
    x_last: bool,
    residual: Tensor | None,
    y: Tensor,
    y_last: bool,
    grads: tuple[Tensor | None, ...],
    small: tuple[Tensor | None, ...],
    lengths: Tensor | None,
    seed: Tensor | None,
) -> None:
    residual, residual_last = (None, y_last) if residual is None else dense(residual)
    (_, width, frames), (grid, options) = y.shape, _programs(y, y.shape[1], tail)
    _tail[grid](
        x, residual, y, *grads, *small, lengths, frames, tail.eps, tail.slope, tail.post_slope,
        **mask(Dropout.of(tail.rate, seed)), C=width * (1 + tail.gated), WIDTH=width,
        X_LAST=x_last, RESIDUAL_LAST=residual_last, Y_LAST=y_last,
        FIXED=tail.has_moments and not tail.measures, ACTIVATION=tail.activation,
        CHANNEL_DROPOUT=tail.channel_dropout, POST=tail.post, **options,
    )  # fmt: skip


def _floats(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(u if u is None else u.float().contiguous() for u in tensors)


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor | None,
    lengths: Tensor | None,
    frame_mask: Tensor | None,
    seed: Tensor | None,
    dtype: torch.dtype,
    channels_last: bool,
    *options: Any,
) -> list[Tensor]:
    tail, (x, x_last) = TailPass(*options), dense(x)
    y = layout.empty(x, channels_last, x.shape[1] // (1 + tail.gated), dtype)
    results = [y]
    if tail.has_moments and moments is None:
        results.append(moments := tail.new_moments(x))
        if y.numel() > 0:
            norms.measure(x, x_last, lengths, moments)
        else:
            moments.zero_()
    if y.numel() > 0:
        small = _floats(weight, bias, moments, frame_mask)
        _launch(tail, x, x_last, residual, y, channels_last, (None,) * 3, small, lengths, seed)
    return results


def backward(
    grad_y: Tensor,
    x: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor | None,
    lengths: Tensor | None,
    frame_mask: Tensor | None,
    seed: Tensor | None,
    dtype: torch.dtype,
    channels_last: bool,
    for_residual: bool,
    *options: Any,
) -> list[Tensor]:
    tail, (grad_y, y_last), x = TailPass(*options), dense(grad_y), x if x is None else dense(x)[0]
    channels, is_affine = grad_y.shape[1] * (1 + tail.gated), weight is not None or bias is not None
    grad_x = layout.empty(grad_y, channels_last, channels, dtype)
    grad_residual = layout.empty(grad_y, y_last) if for_residual else None
    grads = [grad_x] if grad_residual is None else [grad_x, grad_residual]
    if grad_x.numel() == 0:
        return grads + [grad_x.new_zeros(2 * channels, dtype=torch.float32)] * is_affine
    # Unless the moments are fixed, a last launch takes the gradient through the norm.
    goes_on = tail.norm >= 0 and tail.measures
    grad_v = layout.empty(grad_x, channels_last, dtype=torch.float32) if goes_on else grad_x
    tile_sums = norms.new_tile_sums(grad_x) if is_affine or (goes_on and tail.has_moments) else None
    small, sums = _floats(weight, bias, moments, frame_mask), None
    written = (grad_v, grad_residual, tile_sums)
    _launch(tail, x, channels_last, residual, grad_y, y_last, written, small, lengths, seed)
    if tile_sums is not None:
        groups = 1 if moments is None else moments.shape[1]
        sums = tile_sums.new_empty((4, groups, channels))
        norms.add_tiles(tile_sums, sums, grad_x, lengths)
        if is_affine:
            grads.append((sums[:2] if groups == 1 else sums[:2].sum(1)).view(-1))
    if goes_on:
        grid, shared = _programs(grad_x, channels, tail)
        norms.norm_grad[grid](
            x, grad_v, grad_x, small[0], moments, sums, lengths, grad_x.shape[2], tail.eps,
            C=channels, LAST=channels_last, **shared,
        )  # fmt: skip
    return grads
