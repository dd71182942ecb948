"""hidden = relu(dilated_conv(x) + b1);  y = (x + dropout(w2 · hidden + b2)) · frame_mask.

One launch a layer. A program takes 32 frames through both convolutions. Up to 64 channels the
hidden tile stays in registers. A wider one, or one in strict float32, would spill from them, so
the program writes it out and reads it back.
Backward reads x and hidden and recomputes dropout. Its launch for a layer first finishes the
input gradient of the layer above, which needed the hidden gradient of other programs' frames.
"""

import triton
import triton.language as tl
from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import Dropout, Precision
from dass_kernels.gpu.dilated_stack import LayerAbove, OwnLayer
from dass_kernels.taps import Taps
from dass_kernels.triton.arguments import block, count_tiles, dense, mask, products
from dass_kernels.triton.dilated_conv1d import DEPTH_LAST, convolve_tile
from dass_kernels.triton.dropout import drop
from dass_kernels.triton.tiles import (
    BLOCK_T,
    RUN_TIME,
    dot,
    inside,
    load_frames,
    load_tile,
    load_weights,
    locate,
    store_tile,
)
from dass_kernels.triton.weight_grads import weight_grads

__all__ = ["DEPTH_LAST", "layer_backward", "layer_forward", "weight_grads"]


@triton.jit
def _convolve_own(
    held: tl.tensor,
    written: tl.tensor,
    weights: tl.tensor,
    video: tl.tensor,
    t: tl.tensor,
    n: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """A 1×1 of the tile that this program has just computed."""
    if n.shape[0] >= C and PRECISION != "ieee":
        right = load_weights(weights, 0, n, n, C, C)
        sums = dot(held.to(right.dtype), right, tl.zeros(held.shape, tl.float32), PRECISION)
    else:
        tl.debug_barrier()
        sums = convolve_tile(
            written, weights, video, t, n, length, frames, 0, 0, C, C, 1, True, PRECISION, BLOCK_K
        )
    return sums


@triton.jit(do_not_specialize=RUN_TIME)
def _layer_forward(
    x: tl.tensor,
    y: tl.tensor,
    x_copy: tl.tensor,
    hidden: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    lengths: tl.tensor,
    frame_mask: tl.tensor,
    frames: int,
    first: int,
    step: int,
    seed: tl.tensor,
    offset: int,
    threshold: int,
    keep_scale: float,
    C: tl.constexpr,
    TAPS: tl.constexpr,
    X_LAST: tl.constexpr,
    Y_LAST: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    PADDED: tl.constexpr = (C + 63) // 64 * 64
    video, t, length = locate(lengths, frames)
    held = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    for start in range(0, C, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        sums = convolve_tile(
            x,
            weights,
            video,
            t,
            n,
            length,
            frames,
            first,
            step,
            C,
            C,
            TAPS,
            X_LAST,
            PRECISION,
            BLOCK_K,
        )
        sums += tl.load(biases + n)[None, :]
        # A comparison, where a maximum would swallow NaN.
        held = tl.where((sums < 0) | ~inside(t, n, length, C), 0.0, sums)
        if hidden is not None:
            store_tile(hidden, held, video, t, n, frames, C, True)

    pointwise = weights + TAPS * PADDED * PADDED
    for start in range(0, C, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        own = load_tile(x, video, t, n, length, frames, C, X_LAST)
        sums = _convolve_own(
            held, hidden, pointwise, video, t, n, length, frames, C, PRECISION, BLOCK_K
        )
        sums += tl.load(biases + PADDED + n)[None, :]
        sums = own.to(tl.float32) + drop(sums, video, t, n, seed, offset, threshold, keep_scale)
        if frame_mask is not None:
            sums *= load_frames(frame_mask, video, t, length, frames)[:, None]
        store_tile(y, tl.where(inside(t, n, length, C), sums, 0.0), video, t, n, frames, C, Y_LAST)
        if x_copy is not None:
            store_tile(x_copy, own, video, t, n, frames, C, True)


@triton.jit(do_not_specialize=(*RUN_TIME, "dilation", "dilation_slot"))
def _layer_backward(
    upstream: tl.tensor,
    grad: tl.tensor,
    hidden_grad_above: tl.tensor,
    weights_above: tl.tensor,
    hidden: tl.tensor,
    weights: tl.tensor,
    branch_grad: tl.tensor,
    hidden_grad: tl.tensor,
    dilation_slot: tl.tensor,
    lengths: tl.tensor,
    frame_mask: tl.tensor,
    dilation: int,
    frames: int,
    first: int,
    step: int,
    seed: tl.tensor,
    offset: int,
    threshold: int,
    keep_scale: float,
    C: tl.constexpr,
    TAPS: tl.constexpr,
    UPSTREAM_LAST: tl.constexpr,
    GRAD_LAST: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    video, t, length = locate(lengths, frames)
    held = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    for start in range(0, C, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        sums = load_tile(upstream, video, t, n, length, frames, C, UPSTREAM_LAST).to(tl.float32)
        if hidden_grad_above is not None:
            # fmt: off
            sums += convolve_tile(hidden_grad_above, weights_above, video, t, n, length, frames,
                                  first, step, C, C, TAPS, True, PRECISION, BLOCK_K)
            # fmt: on
        if frame_mask is not None:
            sums *= load_frames(frame_mask, video, t, length, frames)[:, None]
        if grad is not None:
            sums = tl.where(inside(t, n, length, C), sums, 0.0)
            store_tile(grad, sums, video, t, n, frames, C, GRAD_LAST)
        if hidden is not None:
            held = drop(sums, video, t, n, seed, offset, threshold, keep_scale)
            store_tile(branch_grad, held, video, t, n, frames, C, True)

    if hidden is not None:
        for start in range(0, C, BLOCK_N):
            n = start + tl.arange(0, BLOCK_N)
            output = load_tile(hidden, video, t, n, length, frames, C, True).to(tl.float32)
            sums = _convolve_own(
                held, branch_grad, weights, video, t, n, length, frames, C, PRECISION, BLOCK_K
            )
            store_tile(hidden_grad, tl.where(output <= 0, 0.0, sums), video, t, n, frames, C, True)
        if tl.program_id(0) == 0:
            tl.store(dilation_slot, dilation)


def layer_forward(
    x: Tensor,
    y: Tensor,
    x_copy: Tensor | None,
    hidden: Tensor | None,
    weights: Tensor,
    biases: Tensor,
    lengths: Tensor | None,
    taps: Taps,
    dropout: Dropout,
    frame_mask: Tensor | None,
    precision: Precision,
) -> None:
    x, x_last = dense(x)
    _, channels, frames = x.shape
    _layer_forward[count_tiles(x),](
        x,
        y,
        x_copy,
        hidden,
        weights,
        biases,
        lengths,
        frame_mask,
        frames,
        taps.first,
        taps.step,
        **mask(dropout),
        C=channels,
        TAPS=taps.size,
        X_LAST=x_last,
        Y_LAST=layout.is_channels_last(y),
        BLOCK_N=block(channels),
        **products(precision),
    )


def layer_backward(
    upstream: Tensor,
    grad: Tensor | None,
    above: LayerAbove | None,
    own: OwnLayer | None,
    lengths: Tensor | None,
    precision: Precision,
) -> None:
    upstream, upstream_last = dense(upstream)
    _, channels, frames = upstream.shape
    taps = above.taps if above else Taps(0, 0, 0)
    _layer_backward[count_tiles(upstream),](
        upstream,
        grad,
        above and above.hidden_grad,
        above and above.weights,
        own and own.hidden,
        own and own.weights,
        own and own.branch_grad,
        own and own.hidden_grad,
        own and own.dilation_slot,
        lengths,
        own and own.mask,
        own.dilation if own else 0,
        frames,
        taps.first,
        taps.step,
        **mask(own.dropout if own else Dropout()),
        C=channels,
        TAPS=taps.size,
        UPSTREAM_LAST=upstream_last,
        GRAD_LAST=grad is None or layout.is_channels_last(grad),
        BLOCK_N=block(channels),
        **products(precision),
    )
