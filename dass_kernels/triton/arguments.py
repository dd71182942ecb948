"""Turns tensors and options into the kernels' arguments."""

from typing import Any

import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.arguments import Taps
from dass_kernels.gpu.arguments import TILE, Dropout, Precision, plane_size

# The tile rule: a tile has at most 32 rows, except that a plain matrix-product loop may have 64
# with 4 warps. From 64 rows on, Triton uses Hopper's wgmma, which Triton 3.6 miscompiles with 8
# warps. tests/kernels/test_ahead_of_time.py checks every kernel against this rule.
ROWS, PRODUCT_ROWS = 32, 64
LAUNCH = {
    "num_warps": 4,
    # Without a stated limit, ptxas spills a few registers to stay at a round number.
    "maxnreg": 255,
    # From Triton 3.10, multiplies and adds are fused only when asked.
    "enable_fp_fusion": True,
}


def dense(x: Tensor) -> tuple[Tensor, bool]:
    """`x` in one of the two layouts that the kernels address, and whether channels are last.

    Neither layout has a stride to pass, so no kernel can be specialised on a video's length.
    """
    channels_last = layout.is_channels_last(x)
    return arranged(x, channels_last), channels_last


def arranged(x: Tensor, channels_last: bool) -> Tensor:
    """`x`, dense in that layout and aligned. Triton would recompile for an unaligned pointer."""
    is_dense = x.mT.is_contiguous() if channels_last else x.is_contiguous()
    return x if is_dense and x.data_ptr() % 16 == 0 else layout.empty(x, channels_last).copy_(x)


def in_fours(x: Tensor, channels_last: bool, taps: Taps) -> bool:
    """Whether a 1×1 can load four frames of a channel at a time.

    This is all that a kernel knows of a video's length. The first-use check compiles both forms.
    """
    return taps.size == 1 and not channels_last and x.shape[2] % 4 == 0


def planes(buffer: Tensor, like: Tensor, channels: int | None = None) -> list[Tensor]:
    """Each row of `buffer` as a channels-last batch with the videos and frames of `like`."""
    videos, width, frames = like.shape[0], channels or like.shape[1], like.shape[2]
    rows = buffer[:, : videos * frames * width].unflatten(1, (videos, frames, width))
    return list(rows.mT.unbind())


def new_planes(like: Tensor, count: int, dtype: torch.dtype, channels: int | None = None) -> Tensor:
    return like.new_empty((count, plane_size(like, channels)), dtype=dtype)


def _by_tap(weights: Tensor, transposed: bool) -> Tensor:
    """(..., out, in, taps) as (..., taps, to, from). `transposed` goes from out to in."""
    return weights.movedim(-1, -3).mT if transposed else weights.movedim(-1, -3)


def packed(weights: Tensor, dtype: torch.dtype, *, transposed: bool = False) -> Tensor:
    """The weights by tap, aligned, with the summed axis contiguous as Hopper's TF32 needs."""
    taps = _by_tap(weights, transposed)
    if taps.is_contiguous() and taps.dtype == dtype and taps.data_ptr() % 16 == 0:
        return taps
    return taps.new_empty(taps.shape, dtype=dtype).copy_(taps)


def packed_layers(weights: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
    """`packed` for each layer of a (layers, out, in, taps) tensor, in one launch.

    The stride between layers is rounded up to a multiple of eight.
    """
    taps = _by_tap(weights, transposed)
    size = taps.numel() // len(taps)
    buffer = taps.new_empty((len(taps), (size + 7) // 8 * 8), dtype=dtype)
    return buffer[:, :size].view(taps.shape).copy_(taps)


def ceil_div(a: int, b: int) -> int:
    """Replaces `triton.cdiv`, which takes several microseconds on the host."""
    return -(-a // b)


def block(channels: int, widest: int = TILE) -> int:
    return min(max(1 << (channels - 1).bit_length(), 16), widest)


def products(precision: Precision) -> dict[str, Any]:
    """Options of the loops that multiply by weights or sum their gradients."""
    return {
        # Either setting is exact for half-precision operands.
        "PRECISION": "ieee" if precision.strict else "tf32",
        "BLOCK_K": 128 // precision.dtype.itemsize,
        "num_stages": 3,
        **LAUNCH,
    }


def on_tensor_cores(precision: Precision) -> str:
    """The precision of `tl.dot`. In strict float32, three TF32 products keep the full accuracy."""
    return "tf32x3" if precision.strict else "tf32"


def mask(dropout: Dropout) -> dict[str, Any]:
    return {
        "seed": dropout.seed,
        "offset": dropout.offset,
        # As int32, or the kernel's signature would depend on the rate.
        "threshold": dropout.threshold - 2**31,
        "keep_scale": dropout.scale,
    }


def count_tiles(x: Tensor, rows: int = ROWS) -> int:
    return x.shape[0] * ceil_div(x.shape[2], rows)
