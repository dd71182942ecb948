"""Turns tensors and options into the kernels' arguments."""

from typing import Any

from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import TILE, Dropout, Precision

LAUNCH = {
    "num_warps": 8,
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
    if x.mT.is_contiguous() if channels_last else x.is_contiguous():
        return x, channels_last
    return layout.arrange_like(x, x), channels_last


def block(channels: int) -> int:
    return TILE if channels > TILE // 2 else TILE // 2


def products(precision: Precision) -> dict[str, Any]:
    """Options of every kernel that multiplies by weights or sums their gradients."""
    return {
        # Half-precision operands are exact under either.
        "PRECISION": "ieee" if precision.strict else "tf32",
        "BLOCK_K": 16 if precision.strict else 32 if precision.tf32 else 64,
        "num_stages": 3,
        **LAUNCH,
    }


def mask(dropout: Dropout) -> dict[str, Any]:
    return {
        "seed": dropout.seed,
        "offset": dropout.offset,
        # As int32, or the kernel's signature would depend on the rate.
        "threshold": dropout.threshold - 2**31,
        "keep_scale": dropout.scale,
    }


def count_tiles(x: Tensor) -> int:
    return x.shape[0] * -(-x.shape[2] // TILE)
