"""LTAM as banded matrix products; csrc/cpu/ltam.cpp gives the formulas.

A tile of frames times its halo gives every pair's product, and each lag is a diagonal of that.
The filter is a Toeplitz matrix, written out once for each video. Three TF32 products stand for each
float32 one, which keeps float32's accuracy, and the softmax is in float64. Backward needs x and the
attention weights.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import new_ltam_weights
from dass_kernels.triton.arguments import LAUNCH, arranged, block, ceil_div, count_tiles, dense
from dass_kernels.triton.tiles import (
    BLOCK_T,
    addresses,
    dot,
    inside,
    load_tile,
    locate,
    loop_bound,
    store_tile,
    video_length,
)

# A program of `_correlate` multiplies TILES tiles by HALO frames each, which gives LAGS diagonals.
TILES, HALO, LAGS = tl.constexpr(2), tl.constexpr(128), tl.constexpr(96)
# The frames per step of the filter, and the channels per step of the correlation. More channels
# would spill registers.
BLOCK_K, CHUNK = tl.constexpr(32), tl.constexpr(16)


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
    """A nearby frame, to subtract from x.

    Differences and gradients do not change under a shift of x, and the shift keeps a large mean
    from swamping them.
    """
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
    LAST: tl.constexpr,
) -> None:
    """Forward: Σ (x[t+l] − x[t])² for l from 0. Backward: Σ grad_y[t] · x[t+l] from −RADIUS."""
    video = tl.program_id(0) // rows
    length = video_length(lengths, video, frames)
    # Forward has extra rows before frame 0, because the zeros there differ from the first frames.
    begin = (tl.program_id(0) % rows - rows + tl.cdiv(frames, TILES * BLOCK_T)) * TILES * BLOCK_T
    CHUNKS: tl.constexpr = (C + CHUNK - 1) // CHUNK
    # The tiles' pairs are added first, so that the diagonals are gathered once.
    totals = tl.zeros((BLOCK_T, HALO), tl.float32)
    for start in range(
        loop_bound(begin), loop_bound(tl.minimum(begin + TILES * BLOCK_T, length)), BLOCK_T
    ):
        t = start + tl.arange(0, BLOCK_T)
        halo = start + tl.program_id(1) * LAGS + tl.arange(0, HALO)
        if grad_y is not None:
            halo -= RADIUS
        pairs = tl.zeros((BLOCK_T, HALO), tl.float32)
        own_norms, halo_norms = tl.zeros((BLOCK_T,), tl.float32), tl.zeros((HALO,), tl.float32)
        for chunk in range(CHUNKS):
            c = chunk * CHUNK + tl.arange(0, CHUNK)
            centre = _load_centre(x, video, start, c, length, frames, C, LAST)
            other = load_tile(x, video, halo, c, length, frames, C, LAST).to(tl.float32) - centre
            if grad_y is None:
                own = load_tile(x, video, t, c, length, frames, C, LAST).to(tl.float32) - centre
                own_norms += tl.sum(own * own, 1)
                halo_norms += tl.sum(other * other, 1)
            else:
                own = load_tile(grad_y, video, t, c, length, frames, C, LAST).to(tl.float32)
            pairs = dot(own, tl.trans(other), pairs, "tf32x3")
        if grad_y is None:
            pairs = own_norms[:, None] + halo_norms[None, :] - 2 * pairs
            # A frame's difference from itself must be exactly zero, or NaN if the frame is NaN.
            pairs *= tl.where(t[:, None] == halo[None, :], 0.0, 1.0)
            real, other_real = (t >= 0) & (t < length), (halo >= 0) & (halo < length)
            pairs = tl.where(real[:, None] | other_real[None, :], pairs, 0.0)
        totals += pairs

    diagonal = tl.arange(0, HALO)
    columns = tl.minimum(tl.arange(0, BLOCK_T)[:, None] + diagonal[None, :], HALO - 1)
    sums = tl.sum(tl.gather(totals, columns, 1), 0)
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
    """The mean of da[l] and da[−l], minus da[0]."""
    ahead = tl.load(sums + RADIUS + lag, lag <= RADIUS, other=0.0)
    behind = tl.load(sums + RADIUS - lag, lag <= RADIUS, other=0.0)
    return 0.25 * (ahead + behind) - 0.5 * tl.load(sums + RADIUS)


@triton.jit(do_not_specialize=("frames", "rows", "lengths"))
def _make_taps(
    partials: tl.tensor,
    sums: tl.tensor,
    attention: tl.tensor,
    taps: tl.tensor,
    bands: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    rows: int,
    scale: float,
    RADIUS: tl.constexpr,
    WIDTH: tl.constexpr,
    PER_FRAME: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Turns the correlation's sums into the filter's taps, with one program per video."""
    COUNT: tl.constexpr = RADIUS + 1 + RADIUS * BACKWARD
    video = tl.program_id(0).to(tl.int64)
    sums += video * COUNT
    attention += video * (RADIUS + 1)
    taps += video * 2 * (RADIUS + 1)
    _sum_rows(partials + video * rows * COUNT, sums, rows, COUNT)
    factor = tl.zeros((), tl.float64) + scale
    if PER_FRAME:
        factor /= tl.maximum(video_length(lengths, video, frames), 1).to(tl.float64)

    # Each lag above 0 counts twice, for +l and −l.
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

    # Row r of a band has the taps around column r + RADIUS, without that of lag 0.
    tl.debug_barrier()
    row = tl.arange(0, BLOCK_T)[:, None]
    for which in tl.static_range(1 + BACKWARD):
        for first in range(0, WIDTH, HALO):
            column = first + tl.arange(0, HALO)[None, :]
            gap = tl.abs(column - row - RADIUS)
            band = tl.load(
                taps + which * (RADIUS + 1) + gap, (gap > 0) & (gap <= RADIUS), other=0.0
            )
            at = ((2 * video + which) * BLOCK_T + row) * WIDTH + column
            tl.store(bands + at, band, column < WIDTH)


@triton.jit
def _filter(
    sums: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    band: tl.tensor,
    centre: tl.tensor,
    video: tl.tensor,
    t: tl.tensor,
    c: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    RADIUS: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
    LAST: tl.constexpr,
) -> tl.tensor:
    start, k = tl.min(t) - RADIUS, tl.arange(0, BLOCK_K)
    band += tl.arange(0, BLOCK_T)[:, None] * WIDTH + k[None, :]
    for first in range(0, WIDTH, BLOCK_K):
        tile = load_tile(x, video, start + first + k, c, length, frames, C, LAST).to(tl.float32)
        if centre is not None:
            tile -= centre
        sums = dot(tl.load(band + first), tile, sums, "tf32x3")
    # Lag 0 stays off the tensor cores, so that a saturated softmax is exactly the identity.
    own = load_tile(x, video, t, c, length, frames, C, LAST).to(tl.float32)
    if centre is not None:
        own -= centre
    return sums + tl.load(taps) * own


@triton.jit(do_not_specialize=("frames", "lengths"))
def _apply_taps(
    signal: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    taps: tl.tensor,
    bands: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    RADIUS: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
    LAST: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """y = taps[0] ∗ signal, plus taps[1] ∗ x in backward."""
    video, t, length = locate(lengths, frames)
    c = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    taps += video.to(tl.int64) * 2 * (RADIUS + 1)
    bands += video.to(tl.int64) * 2 * BLOCK_T * WIDTH
    sums = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    sums = _filter(
        sums, signal, taps, bands, None, video, t, c, length, frames, RADIUS, WIDTH, C, LAST
    )
    if x is not None:
        centre = _load_centre(x, video, tl.min(t), c, length, frames, C, LAST)
        taps, bands = taps + RADIUS + 1, bands + BLOCK_T * WIDTH
        sums = _filter(
            sums, x, taps, bands, centre, video, t, c, length, frames, RADIUS, WIDTH, C, LAST
        )
    store_tile(y, tl.where(inside(t, c, length, C), sums, 0.0), video, t, c, frames, C, LAST)


def forward(
    x: Tensor, lengths: Tensor | None, radius: int, scale: float, per_frame: bool
) -> tuple[Tensor, Tensor]:
    attention = new_ltam_weights(x, radius)
    return backward(None, x, attention, lengths, scale, per_frame), attention


def backward(
    grad_y: Tensor | None,
    x: Tensor,
    attention: Tensor,
    lengths: Tensor | None,
    scale: float,
    per_frame: bool,
) -> Tensor:
    """Without `grad_y`, the same three launches are the forward pass."""
    result, (videos, channels, frames) = layout.empty_like(x), x.shape
    if x.numel() == 0:
        return result
    (x, last), radius, is_backward = dense(x), attention.shape[1] - 1, grad_y is not None
    grad_y = None if grad_y is None else arranged(grad_y, last)
    span, lags = TILES.value * BLOCK_T.value, radius + 1 + radius * is_backward
    rows = ceil_div(frames, span) + (0 if is_backward else ceil_div(radius, span))
    width = ceil_div(BLOCK_T.value + 2 * radius, BLOCK_K.value) * BLOCK_K.value
    partials = x.new_empty((videos, rows, lags), dtype=torch.float32)
    sums = x.new_empty((videos, lags), dtype=torch.float64)
    taps = partials.new_empty((videos, 2, radius + 1))
    bands = partials.new_empty((videos, 2, BLOCK_T.value, width))
    sizes = {"RADIUS": radius, "C": channels, "LAST": last, "num_stages": 2, **LAUNCH}

    _correlate[videos * rows, ceil_div(lags, LAGS.value)](
        x, grad_y, partials, lengths, frames, rows, **sizes
    )
    _make_taps[videos,](
        partials, sums, attention.contiguous(), taps, bands, lengths, frames, rows, scale,
        RADIUS=radius, WIDTH=width, PER_FRAME=per_frame, BACKWARD=is_backward, **LAUNCH,
    )  # fmt: skip
    _apply_taps[count_tiles(x), ceil_div(channels, block(channels))](
        *((grad_y, x) if is_backward else (x, None)), result, taps, bands, lengths, frames,
        WIDTH=width, BLOCK_N=block(channels), **sizes,
    )  # fmt: skip
    return result
