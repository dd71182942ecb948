"""Turns tensors and options into the kernels' arguments."""

from typing import Any

from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import TILE, Dropout, Precision

# The tile rule: a tile has 32 rows at most, unless its kernel is a plain matrix-product loop, which
# may have 64 with 4 warps. Triton takes Hopper's wgmma from 64 rows on, and Triton 3.6 compiles
# that wrongly with 8 warps. tests/kernels/test_ahead_of_time.py holds every kernel to the rule.
ROWS = 32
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
    """Dense in that layout, and aligned, since Triton compiles anew for a pointer that is not."""
    is_dense = x.mT.is_contiguous() if channels_last else x.is_contiguous()
    return x if is_dense and x.data_ptr() % 16 == 0 else layout.empty(x, channels_last).copy_(x)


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


def count_tiles(x: Tensor, rows: int = ROWS) -> int:
    return x.shape[0] * -(-x.shape[2] // rows)
