"""y[t] = bias + Σ_tap x[t + offset(tap)] · weights[tap], with dropout before or after.

With transposed weights and negated offsets this is the input's gradient. A program computes
32 frames by up to 64 channels. Backward reads x again and recomputes the mask.
"""

import triton
import triton.language as tl
from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import Dropout, Precision
from dass_kernels.taps import Taps
from dass_kernels.triton.arguments import block, count_tiles, dense, mask, products
from dass_kernels.triton.dropout import drop
from dass_kernels.triton.tiles import (
    RUN_TIME,
    dot,
    inside,
    load_tile,
    load_weights,
    locate,
    loop_bound,
    store_tile,
    tap_offset,
)
from dass_kernels.triton.weight_grads import weight_grads

__all__ = ["DEPTH_LAST", "convolve", "weight_grads"]

# Whether the axis that a product sums over is the contiguous one of its packed weights, as
# Hopper's TF32 instructions need.
DEPTH_LAST = True


@triton.jit
def convolve_tile(
    x: tl.tensor,
    weights: tl.tensor,
    video: tl.tensor,
    t: tl.tensor,
    n: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    FROM: tl.constexpr,
    TO: tl.constexpr,
    TAPS: tl.constexpr,
    LAST: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
    spread: tl.tensor = 0,
    seed: tl.tensor = None,
    offset: tl.tensor = 0,
    threshold: tl.tensor = 0,
    keep_scale: tl.tensor = 0.0,
) -> tl.tensor:
    """A dilated halo can be many tiles wide, so each tap loads its own shifted tile."""
    CHUNKS: tl.constexpr = (FROM + BLOCK_K - 1) // BLOCK_K
    sums = tl.zeros((t.shape[0], n.shape[0]), tl.float32)
    # The added zero hides the count from LLVM, which would unroll the loop until it spills.
    for index in range(loop_bound(TAPS * CHUNKS + tl.minimum(frames, 0))):
        tap = index // CHUNKS
        k = index % CHUNKS * BLOCK_K + tl.arange(0, BLOCK_K)
        source = t + tap_offset(tap, first, step, spread, TAPS)
        tile = load_tile(x, video, source, k, length, frames, FROM, LAST)
        dropped = drop(tile, video, source, k, seed, offset, threshold, keep_scale)
        right = load_weights(weights, tap, k, n, FROM, TO)
        sums = dot(dropped.to(right.dtype), right, sums, PRECISION)
    return sums


@triton.jit(do_not_specialize=RUN_TIME)
def _convolve(
    x: tl.tensor,
    y: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    first: int,
    step: int,
    spread: int,
    seed: tl.tensor,
    offset: int,
    threshold: int,
    keep_scale: float,
    DROPS_OUTPUT: tl.constexpr,
    FROM: tl.constexpr,
    TO: tl.constexpr,
    TAPS: tl.constexpr,
    X_LAST: tl.constexpr,
    Y_LAST: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    video, t, length = locate(lengths, frames)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    # fmt: off
    if DROPS_OUTPUT:
        sums = convolve_tile(x, weights, video, t, n, length, frames, first, step,
                             FROM, TO, TAPS, X_LAST, PRECISION, BLOCK_K, spread)
        sums = drop(sums, video, t, n, seed, offset, threshold, keep_scale)
    else:
        sums = convolve_tile(x, weights, video, t, n, length, frames, first, step,
                             FROM, TO, TAPS, X_LAST, PRECISION, BLOCK_K, spread,
                             seed, offset, threshold, keep_scale)
    # fmt: on
    if bias is not None:
        sums += tl.load(bias + n)[None, :]
    store_tile(y, tl.where(inside(t, n, length, TO), sums, 0.0), video, t, n, frames, TO, Y_LAST)


def convolve(
    source: Tensor,
    target: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    taps: Taps,
    dropout: Dropout,
    precision: Precision,
    *,
    drops_output: bool,
) -> None:
    source, source_last = dense(source)
    _, channels, frames = target.shape
    _convolve[count_tiles(source), triton.cdiv(channels, block(channels))](
        source,
        target,
        weights,
        bias,
        lengths,
        frames,
        taps.first,
        taps.step,
        taps.spread,
        **mask(dropout),
        DROPS_OUTPUT=drops_output,
        FROM=source.shape[1],
        TO=channels,
        TAPS=taps.size,
        X_LAST=source_last,
        Y_LAST=layout.is_channels_last(target),
        BLOCK_N=block(channels),
        **products(precision),
    )
