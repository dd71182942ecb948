"""LTAM as banded matrix products; csrc/cpu/ltam.cpp gives the formulas.

A tile of frames times its halo gives every pair's product, and each lag is a diagonal of that.
The filter is a Toeplitz matrix. Three TF32 products stand for each float32 one, which keeps
float32's accuracy, and the softmax is in float64. Backward needs x and the attention weights.
"""

import triton
import triton.language as tl
from torch import Tensor

from dass_kernels import layout
from dass_kernels.triton.arguments import LAUNCH, arranged, count_tiles, dense
from dass_kernels.triton.tiles import (
    BLOCK_T,
    addresses,
    dot,
    inside,
    load_tile,
    locate,
    store_tile,
    video_length,
)

# A correlating program takes FRAMES frames against HALO, which covers LAGS whole diagonals.
FRAMES, HALO, LAGS = tl.constexpr(32), tl.constexpr(128), tl.constexpr(96)
BLOCK_K = tl.constexpr(16)
# The channels of a filtering program. With 64, backward spills registers.
BLOCK_N = tl.constexpr(32)


@triton.jit
def _load_centre(
    x: tl.tensor,
    video: tl.tensor,
    frame: tl.tensor,
    c: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    C: tl.constexpr,
    LAST: tl.constexpr,
) -> tl.tensor:
    """One nearby frame. Gaps and gradients are unchanged by a shift of x, and taking this off
    keeps a large mean from swamping them."""
    t = tl.maximum(frame, 0) + tl.arange(0, 1)
    pointers = addresses(x, video, t, c, frames, C, LAST)
    return tl.load(pointers, inside(t, c, length, C), other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=("frames", "rows", "lengths"))
def _correlate(
    x: tl.tensor,
    grad_y: tl.tensor,
    partials: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    rows: int,
    RADIUS: tl.constexpr,
    C: tl.constexpr,
    X_LAST: tl.constexpr,
    GRAD_LAST: tl.constexpr,
) -> None:
    """Forward: Σ (x[t+l] − x[t])² for l from 0. Backward: Σ grad_y[t] · x[t+l] from −RADIUS."""
    video = tl.program_id(0) // rows
    length = video_length(lengths, video, frames)
    # Forward has extra rows before frame 0, because the zeros there differ from the first frames.
    start = (tl.program_id(0) % rows - rows + tl.cdiv(frames, FRAMES)) * FRAMES
    t = start + tl.arange(0, FRAMES)
    halo = start + tl.program_id(1) * LAGS + tl.arange(0, HALO)
    if grad_y is not None:
        halo -= RADIUS

    pairs = tl.zeros((FRAMES, HALO), tl.float32)
    own_norms, halo_norms = tl.zeros((FRAMES,), tl.float32), tl.zeros((HALO,), tl.float32)
    for first in range(0, C, BLOCK_K):
        c = first + tl.arange(0, BLOCK_K)
        centre = _load_centre(x, video, start, c, length, frames, C, X_LAST)
        other = load_tile(x, video, halo, c, length, frames, C, X_LAST).to(tl.float32) - centre
        if grad_y is None:
            own = load_tile(x, video, t, c, length, frames, C, X_LAST).to(tl.float32) - centre
            own_norms += tl.sum(own * own, 1)
            halo_norms += tl.sum(other * other, 1)
        else:
            own = load_tile(grad_y, video, t, c, length, frames, C, GRAD_LAST).to(tl.float32)
        pairs = dot(own, tl.trans(other), pairs, "tf32x3")
    if grad_y is None:
        pairs = own_norms[:, None] + halo_norms[None, :] - 2 * pairs
        # A frame's gap to itself is exactly zero, unless it is NaN, and so is that of two zeros.
        pairs *= tl.where(t[:, None] == halo[None, :], 0.0, 1.0)
        real, other_real = (t >= 0) & (t < length), (halo >= 0) & (halo < length)
        pairs = tl.where(real[:, None] | other_real[None, :], pairs, 0.0)

    diagonal = tl.arange(0, HALO)
    columns = tl.minimum(tl.arange(0, FRAMES)[:, None] + diagonal[None, :], HALO - 1)
    sums = tl.sum(tl.gather(pairs, columns, 1), 0)
    lags = RADIUS + 1 if grad_y is None else 2 * RADIUS + 1
    lag = tl.program_id(1) * LAGS + diagonal
    row = partials + tl.program_id(0).to(tl.int64) * lags
    tl.store(row + lag, sums, (diagonal < LAGS) & (lag < lags))


@triton.jit
def _sum_rows(partials: tl.tensor, sums: tl.tensor, rows: tl.tensor, COUNT: tl.constexpr) -> None:
    for first in range(0, COUNT, HALO):
        lag = first + tl.arange(0, HALO)
        totals = tl.zeros((32, HALO), tl.float64)
        done = 0
        while done < rows:
            row = done + tl.arange(0, 32)
            pointers = partials + row.to(tl.int64)[:, None] * COUNT + lag[None, :]
            totals += tl.load(pointers, inside(row, lag, rows, COUNT), other=0.0).to(tl.float64)
            done += 32
        tl.store(sums + lag, tl.sum(totals, 0), lag < COUNT)
    tl.debug_barrier()


@triton.jit
def _rise(sums: tl.tensor, lag: tl.tensor, RADIUS: tl.constexpr) -> tl.tensor:
    """The mean of da[l] and da[−l], less da[0]."""
    ahead = tl.load(sums + RADIUS + lag, lag <= RADIUS, other=0.0)
    behind = tl.load(sums + RADIUS - lag, lag <= RADIUS, other=0.0)
    return 0.25 * (ahead + behind) - 0.5 * tl.load(sums + RADIUS)


@triton.jit(do_not_specialize=("frames", "rows", "lengths"))
def _make_taps(
    partials: tl.tensor,
    sums: tl.tensor,
    attention: tl.tensor,
    taps: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    rows: int,
    scale: float,
    RADIUS: tl.constexpr,
    PER_FRAME: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """One program a video."""
    COUNT: tl.constexpr = RADIUS + 1 + RADIUS * BACKWARD
    video = tl.program_id(0).to(tl.int64)
    sums += video * COUNT
    attention += video * (RADIUS + 1)
    taps += video * 2 * (RADIUS + 1)
    _sum_rows(partials + video * rows * COUNT, sums, rows, COUNT)
    factor = tl.zeros((), tl.float64) + scale
    if PER_FRAME:
        factor /= tl.maximum(video_length(lengths, video, frames), 1).to(tl.float64)

    # Each lag above 0 stands for two.
    totals, largest = tl.zeros((HALO,), tl.float64), tl.zeros((), tl.float64)
    if not BACKWARD:
        for first in range(0, RADIUS + 1, HALO):
            lag = first + tl.arange(0, HALO)
            scores = -0.5 * factor * tl.load(sums + lag, lag <= RADIUS, other=0.0)
            largest = tl.maximum(largest, tl.max(scores))
    for first in range(0, RADIUS + 1, HALO):
        lag = first + tl.arange(0, HALO)
        if BACKWARD:
            terms = tl.load(attention + lag, lag <= RADIUS) * _rise(sums, lag, RADIUS)
        else:
            terms = tl.exp(-0.5 * factor * tl.load(sums + lag, lag <= RADIUS) - largest)
        totals += tl.where(lag <= RADIUS, tl.where(lag == 0, terms, 2 * terms), 0.0)
    total = tl.sum(totals)

    for first in range(0, RADIUS + 1, HALO):
        lag = first + tl.arange(0, HALO)
        if BACKWARD:
            weights = tl.load(attention + lag, lag <= RADIUS)
            score_taps = 2 * factor * weights * (_rise(sums, lag, RADIUS) - total)
            tl.store(taps + RADIUS + 1 + lag, score_taps.to(tl.float32), lag <= RADIUS)
        else:
            weights = tl.exp(-0.5 * factor * tl.load(sums + lag, lag <= RADIUS) - largest) / total
            tl.store(attention + lag, weights, lag <= RADIUS)
        output_taps = 0.5 * tl.where(lag == 0, weights + 1, weights)
        tl.store(taps + lag, output_taps.to(tl.float32), lag <= RADIUS)


@triton.jit
def _filter(
    x: tl.tensor,
    taps: tl.tensor,
    centre: tl.tensor,
    video: tl.tensor,
    t: tl.tensor,
    c: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    RADIUS: tl.constexpr,
    C: tl.constexpr,
    LAST: tl.constexpr,
) -> tl.tensor:
    start = tl.min(t) - RADIUS
    sums = tl.zeros((BLOCK_T, c.shape[0]), tl.float32)
    for first in range(0, BLOCK_T + 2 * RADIUS, BLOCK_K):
        source = start + first + tl.arange(0, BLOCK_K)
        lag = tl.abs(source[None, :] - t[:, None])
        band = tl.load(taps + lag, (lag > 0) & (lag <= RADIUS), other=0.0)
        tile = load_tile(x, video, source, c, length, frames, C, LAST).to(tl.float32) - centre
        sums = dot(band, tile, sums, "tf32x3")
    # Lag 0 stays off the tensor cores, so that a saturated softmax is exactly the identity.
    own = load_tile(x, video, t, c, length, frames, C, LAST).to(tl.float32) - centre
    return sums + tl.load(taps) * own


@triton.jit(do_not_specialize=("frames", "lengths"))
def _apply_taps(
    signal: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    taps: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    RADIUS: tl.constexpr,
    C: tl.constexpr,
    SIGNAL_LAST: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    """y = taps[0] ∗ signal, plus taps[1] ∗ x in backward. x has the layout of y."""
    video, t, length = locate(lengths, frames)
    c = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    taps += video.to(tl.int64) * 2 * (RADIUS + 1)
    sums = _filter(signal, taps, 0.0, video, t, c, length, frames, RADIUS, C, SIGNAL_LAST)
    if x is not None:
        centre = _load_centre(x, video, tl.min(t), c, length, frames, C, LAST)
        sums += _filter(x, taps + RADIUS + 1, centre, video, t, c, length, frames, RADIUS, C, LAST)
    store_tile(y, tl.where(inside(t, c, length, C), sums, 0.0), video, t, c, frames, C, LAST)


def partial_rows(frames: int, channels: int, radius: int, backward: bool) -> int:
    lead = 0 if backward else triton.cdiv(radius, FRAMES.value)
    return int(lead + triton.cdiv(frames, FRAMES.value))


def correlate(
    x: Tensor, grad_y: Tensor | None, partials: Tensor, lengths: Tensor | None, radius: int
) -> None:
    x, x_last = dense(x)
    grad_y, grad_last = (None, False) if grad_y is None else (arranged(grad_y, x_last), x_last)
    videos, rows, lags = partials.shape
    _correlate[videos * rows, triton.cdiv(lags, LAGS.value)](
        x,
        grad_y,
        partials,
        lengths,
        x.shape[2],
        rows,
        RADIUS=radius,
        C=x.shape[1],
        X_LAST=x_last,
        GRAD_LAST=grad_last,
        num_stages=2,
        **LAUNCH,
    )


def make_taps(
    x: Tensor,
    partials: Tensor,
    sums: Tensor,
    attention: Tensor,
    taps: Tensor,
    lengths: Tensor | None,
    scale: float,
    per_frame: bool,
    backward: bool,
) -> None:
    _make_taps[len(x),](
        partials,
        sums,
        attention,
        taps,
        lengths,
        x.shape[2],
        partials.shape[1],
        scale,
        RADIUS=attention.shape[1] - 1,
        PER_FRAME=per_frame,
        BACKWARD=backward,
        **LAUNCH,
    )


def apply_taps(
    signal: Tensor, x: Tensor | None, y: Tensor, taps: Tensor, lengths: Tensor | None
) -> None:
    signal_last = layout.is_channels_last(y)
    signal = arranged(signal, signal_last)
    _, channels, frames = y.shape
    _apply_taps[count_tiles(y), triton.cdiv(channels, BLOCK_N.value)](
        signal,
        None if x is None else dense(x)[0],
        y,
        taps,
        lengths,
        frames,
        RADIUS=taps.shape[2] - 1,
        C=channels,
        SIGNAL_LAST=signal_last,
        LAST=layout.is_channels_last(y),
        num_stages=2,
        **LAUNCH,
    )
