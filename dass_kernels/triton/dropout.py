"""The counter-based dropout mask; dass_kernels/reference/dropout.py defines it."""

import triton
import triton.language as tl


@triton.jit
def _derive(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    z = key + tl.full((), 0x9E3779B97F4A7C15, tl.uint64) * (index + 1).to(tl.uint64)
    z = (z ^ z >> 30) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    z = (z ^ z >> 27) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return z ^ z >> 31


@triton.jit
def _mix32(z: tl.tensor) -> tl.tensor:
    z = (z ^ z >> 16) * tl.full((), 0x7FEB352D, tl.uint32)
    return (z ^ z >> 15) * tl.full((), 0x846CA68B, tl.uint32)


@triton.jit
def _keys(key: tl.tensor, counters: tl.tensor) -> tl.tensor:
    return _mix32(_mix32(counters.to(tl.uint32) + key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))


@triton.jit
def frame_keys(video: tl.tensor, t: tl.tensor, seed: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """The part of the hash that a loop over channels need not repeat."""
    stream = _derive(tl.load(seed).to(tl.uint64), offset)
    return stream, _keys(_derive(stream, video), t)


@triton.jit
def drop_keyed(
    tile: tl.tensor,
    keys: tl.tuple,
    c: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    FRAMES_AXIS: tl.constexpr = 0,
) -> tl.tensor:
    """Multiplies by the mask, rather than selecting, so a dropped NaN stays NaN as in PyTorch."""
    stream, frames = keys
    channels = _keys(stream, c)
    draws = _mix32(tl.expand_dims(frames, 1 - FRAMES_AXIS) + tl.expand_dims(channels, FRAMES_AXIS))
    keep = draws >= threshold.to(tl.uint32) + tl.full((), 2**31, tl.uint32)
    return tile.to(tl.float32) * tl.where(keep, keep_scale, 0.0)


@triton.jit
def drop(
    tile: tl.tensor,
    video: tl.tensor,
    t: tl.tensor,
    c: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
) -> tl.tensor:
    if seed is not None:
        tile = drop_keyed(tile, frame_keys(video, t, seed, offset), c, threshold, keep_scale)
    return tile


@triton.jit
def pair_factors(
    video: tl.tensor,
    t: tl.tensor,
    c: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
) -> tl.tensor:
    """The mask's factor for each pair of a frame and a channel. `t` and `c` have one shape."""
    factors = tl.full(t.shape, 1.0, tl.float32)
    if seed is not None:
        stream, frames = frame_keys(video, t, seed, offset)
        draws = _mix32(frames + _keys(stream, c))
        keep = draws >= threshold.to(tl.uint32) + tl.full((), 2**31, tl.uint32)
        factors = tl.where(keep, keep_scale, 0.0)
    return factors
