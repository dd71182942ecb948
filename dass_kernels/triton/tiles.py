"""What the kernels share. A tile has one row per frame and one column per channel."""

import triton
import triton.language as tl

from dass_kernels.triton.arguments import ROWS

BLOCK_T = tl.constexpr(ROWS)
# The arguments that change from call to call, and must not be specialised. Otherwise Triton would
# recompile whenever a number is 1, or a number or an address is a multiple of 16.
RUN_TIME = (
    "frames",
    "first",
    "step",
    "spread",
    "offset",
    "threshold",
    "lengths",
    "seed",
    "bias",
    "dilation_slot",
    "frame_mask",
)


# Not a constant for the kernels to test, because Triton checks each such global at every launch.
if triton.knobs.runtime.interpret:

    def loop_bound(count: tl.tensor) -> tl.tensor:
        """Triton 3.6's interpreter cannot itself turn a scalar into an int under NumPy 2.4."""
        return count.handle.data.item()

    @triton.jit
    def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
        # The interpreter would multiply the bits of a bfloat16 as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
        if PRECISION == "tf32":
            # The tensor cores ignore the last 13 bits in TF32, but the interpreter does not.
            a = (a.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
            b = (b.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
        return tl.dot(a, b, sums)

else:

    @triton.jit
    def loop_bound(count: tl.tensor) -> tl.tensor:
        return count

    @triton.jit
    def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
        return tl.dot(a, b, sums, input_precision=PRECISION)


@triton.jit
def video_length(lengths: tl.tensor, video: tl.tensor, frames: tl.tensor) -> tl.tensor:
    """The video's length, clamped to `frames`, because lengths on the device are not checked."""
    length = frames
    if lengths is not None:
        length = tl.minimum(tl.maximum(tl.load(lengths + video), 0), frames).to(tl.int32)
    return length


@triton.jit
def locate(
    lengths: tl.tensor, frames: tl.tensor, ROWS: tl.constexpr = BLOCK_T, index: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's video, its frame indices and the video's length.

    The tile is by default this program's.
    """
    if index is None:
        index = tl.program_id(0)
    tiles = tl.cdiv(frames, ROWS)
    video = index // tiles
    return video, index % tiles * ROWS + tl.arange(0, ROWS), video_length(lengths, video, frames)


@triton.jit
def tap_offset(
    tap: tl.tensor, first: tl.tensor, step: tl.tensor, spread: tl.tensor, TAPS: tl.constexpr
) -> tl.tensor:
    return first + tap * step + tl.where(tap == TAPS - 1, spread, 0) - tl.where(tap == 0, spread, 0)


@triton.jit
def addresses(
    x: tl.tensor,
    video: tl.tensor,
    t: tl.tensor,
    c: tl.tensor,
    frames: tl.tensor,
    CHANNELS: tl.constexpr,
    LAST: tl.constexpr,
) -> tl.tensor:
    x += video.to(tl.int64) * frames * CHANNELS
    if LAST:
        x += t.to(tl.int64)[:, None] * CHANNELS + c[None, :]
    else:
        x += c.to(tl.int64)[None, :] * frames + t[:, None]
    return x


@triton.jit
def inside(t: tl.tensor, c: tl.tensor, length: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return ((t >= 0) & (t < length))[:, None] & (c < CHANNELS)[None, :]


@triton.jit
def load_tile(
    x: tl.tensor,
    video: tl.tensor,
    t: tl.tensor,
    c: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    CHANNELS: tl.constexpr,
    LAST: tl.constexpr,
) -> tl.tensor:
    """Loads a tile, with zeros outside the video's frames and channels."""
    pointers = addresses(x, video, t, c, frames, CHANNELS, LAST)
    return tl.load(pointers, inside(t, c, length, CHANNELS), other=0.0)


@triton.jit
def load_frames(
    values: tl.tensor, video: tl.tensor, t: tl.tensor, length: tl.tensor, frames: tl.tensor
) -> tl.tensor:
    """Loads from a (videos, frames) tensor, with zeros past the video's end."""
    return tl.load(values + video.to(tl.int64) * frames + t, t < length, other=0.0)


@triton.jit
def store_tile(
    y: tl.tensor,
    tile: tl.tensor,
    video: tl.tensor,
    t: tl.tensor,
    c: tl.tensor,
    frames: tl.tensor,
    CHANNELS: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    """Stores the part of the tile that lies inside the tensor, padding included."""
    pointers = addresses(y, video, t, c, frames, CHANNELS, LAST)
    tl.store(pointers, tile.to(y.dtype.element_ty), inside(t, c, frames, CHANNELS))


@triton.jit
def load_weights(
    weights: tl.tensor,
    tap: tl.tensor,
    k: tl.tensor,
    n: tl.tensor,
    FROM: tl.constexpr,
    TO: tl.constexpr,
) -> tl.tensor:
    """Loads a (k, n) tile of weights stored as (taps, to, from), with zeros outside them."""
    pointers = weights + (tap * TO + n[None, :]) * FROM + k[:, None]
    return tl.load(pointers, (k < FROM)[:, None] & (n < TO)[None, :], other=0.0)
