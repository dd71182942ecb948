"""Turns tensors and options into the kernels' arguments."""

from typing import Any

import torch
import triton
from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import TILE, Dropout, Precision


def dense(x: Tensor) -> tuple[Tensor, bool]:
    """`x` in one of the two layouts that the kernels address, and whether channels are last.

    Neither layout has a stride to pass, so no kernel can be specialised on a video's length.
    """
    channels_last = layout.is_channels_last(x)
    if x.mT.is_contiguous() if channels_last else x.is_contiguous():
        return x, channels_last
    return layout.arrange_like(x, x), channels_last


def block(channels: int) -> int:
    return max(16, min(TILE, int(triton.next_power_of_2(channels))))


def products(precision: Precision) -> dict[str, Any]:
    """Options of every kernel that multiplies by weights or sums their gradients."""
    return {
        "PRECISION": "tf32" if precision.tf32 else "ieee",
        "BLOCK_K": 32 if precision.dtype == torch.float32 else 64,
        "num_warps": 8,
        "num_stages": 3,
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
