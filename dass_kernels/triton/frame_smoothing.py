"""ASRF's smoothing; csrc/cpu/frame_smoothing.cpp gives the formulas.

One launch sums the features' squared steps, in a few parts of the channels so that one video fills
the card. In the next, a program takes one row through three sweeps over its frames.
"""

import triton
import triton.language as tl
from torch import Tensor

from dass_kernels import layout
from dass_kernels.triton.arguments import LAUNCH, ceil_div, count_tiles
from dass_kernels.triton.tiles import RUN_TIME, load_tile, locate, loop_bound, video_length

_CHANNELS, _FRAMES = tl.constexpr(64), tl.constexpr(512)
_MAX_PARTS = 4


@triton.jit(do_not_specialize=(*RUN_TIME, "x"))
def _squared_steps(
    x: tl.tensor,
    squares: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    C: tl.constexpr,
    PARTS: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    video, t, length = locate(lengths, frames)
    part = tl.program_id(1)
    sums = tl.zeros((t.shape[0], _CHANNELS), tl.float32)
    for first in range(0, C, PARTS * _CHANNELS):
        c = first + part * _CHANNELS + tl.arange(0, _CHANNELS)
        step = load_tile(x, video, t, c, length, frames, C, LAST).to(tl.float32)
        step -= load_tile(x, video, t - 1, c, length, frames, C, LAST).to(tl.float32)
        sums += step * step
    tl.store(
        squares + (video.to(tl.int64) * PARTS + part) * frames + t, tl.sum(sums, 1), t < frames
    )


@triton.jit
def _add_to_softmax(
    largest: tl.tensor, total: tl.tensor, z: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    z = tl.load(z, real, other=-float("inf"))
    top = tl.maximum(largest, tl.max(z))
    return top, total * tl.exp(largest - top) + tl.sum(tl.exp(z - top))


@triton.jit
def _terms(
    z: tl.tensor,
    squares: tl.tensor,
    t: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    shift: tl.tensor,
    cap: tl.tensor,
    rate: tl.tensor,
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The loss of the step to each frame, and its slope. They are zero where there is no step."""
    real = (t > 0) & (t < length)
    jump = tl.load(z + t, real, other=0.0) - tl.load(z + t - 1, real, other=0.0) - shift
    capped = jump * jump > cap
    loss, slope = tl.where(capped, cap, jump * jump), tl.where(capped, 0.0, 2 * jump)
    if squares is not None:
        distances = tl.zeros(t.shape, tl.float32)
        for part in tl.static_range(PARTS):
            distances += tl.load(squares + part * frames.to(tl.int64) + t, real, other=0.0)
        weights = tl.exp(rate * tl.sqrt(distances))
        loss, slope = loss * weights, slope * weights
    return tl.where(real, loss, 0.0), tl.where(real, slope, 0.0)


@triton.jit(do_not_specialize=(*RUN_TIME, "videos", "classes"))
def _smooth_rows(
    logits: tl.tensor,
    squares: tl.tensor,
    losses: tl.tensor,
    grad: tl.tensor,
    lengths: tl.tensor,
    videos: int,
    classes: int,
    frames: int,
    smoothing: float,
    cap: float,
    rate: float,
    PARTS: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0), tl.arange(0, _FRAMES)
    video = row // classes % videos
    length, z = video_length(lengths, video, frames), logits + row.to(tl.int64) * frames
    if squares is not None:
        squares += video.to(tl.int64) * PARTS * frames
    counted = videos
    if lengths is not None:
        counted = 0
        for first in range(0, loop_bound(videos), _FRAMES):
            own = tl.load(lengths + first + lanes, first + lanes < videos, other=0)
            counted += tl.sum((own > 0).to(tl.int32))
    factor = smoothing / tl.maximum(counted, 1) / classes / tl.maximum(length - 1, 1)

    later_top, later_total = tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32)
    earlier_top, earlier_total = later_top, later_total
    for first in range(0, loop_bound(length - 1), _FRAMES):
        t = first + lanes
        later_top, later_total = _add_to_softmax(later_top, later_total, z + t + 1, t < length - 1)
        earlier_top, earlier_total = _add_to_softmax(
            earlier_top, earlier_total, z + t, t < length - 1
        )
    later_log = tl.log(tl.where(length > 1, later_total, 1.0))
    earlier_log = tl.log(tl.where(length > 1, earlier_total, 1.0))
    shift = (later_top - earlier_top) + (later_log - earlier_log)

    loss, slopes = tl.zeros(lanes.shape, tl.float32), tl.zeros(lanes.shape, tl.float32)
    for first in range(0, loop_bound(length), _FRAMES):
        terms, slope = _terms(z, squares, first + lanes, length, frames, shift, cap, rate, PARTS)
        loss, slopes = loss + terms, slopes + slope
    tl.store(losses + row, factor * tl.sum(loss))

    total = tl.sum(slopes)
    for first in range(0, loop_bound(frames), _FRAMES):
        t = first + lanes
        _, slope = _terms(z, squares, t, length, frames, shift, cap, rate, PARTS)
        _, next_slope = _terms(z, squares, t + 1, length, frames, shift, cap, rate, PARTS)
        later = tl.load(z + t, (t > 0) & (t < length), other=-float("inf"))
        earlier = tl.load(z + t, t < length - 1, other=-float("inf"))
        shares = tl.exp(later - later_top - later_log) - tl.exp(earlier - earlier_top - earlier_log)
        result = tl.where(t < length, factor * (slope - next_slope - shares * total), 0.0)
        tl.store(grad + row.to(tl.int64) * frames + t, result, t < frames)


def forward(
    logits: Tensor,
    features: Tensor | None,
    lengths: Tensor | None,
    smoothing: float,
    cap: float,
    sigma: float,
) -> tuple[Tensor, Tensor]:
    stages, videos, classes, frames = logits.shape
    grad = logits.new_empty(logits.shape)
    if logits.numel() == 0:
        return logits.new_zeros(()), grad
    losses, squares, parts = logits.new_empty(stages * videos * classes), None, 0
    if features is not None:
        parts = min(ceil_div(features.shape[1], _CHANNELS.value), _MAX_PARTS)
        squares = logits.new_empty((videos, parts, frames))
        _squared_steps[count_tiles(features), parts](
            features, squares, lengths, frames, C=features.shape[1], PARTS=parts,
            LAST=layout.is_channels_last(features), **LAUNCH,
        )  # fmt: skip
    _smooth_rows[len(losses),](
        logits, squares, losses, grad, lengths, videos, classes, frames, smoothing, cap,
        -0.5 / sigma**2, PARTS=parts, **LAUNCH,
    )  # fmt: skip
    return losses.sum(), grad
