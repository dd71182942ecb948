"""What the launchers of both backends take."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

TILE = 64
# Frames are counted in 32 bits, and a tap may reach as far again.
MOST_FRAMES = 2**30


class Precision(NamedTuple):
    """How products are taken. Sums are always float32."""

    dtype: torch.dtype
    tf32: bool

    @staticmethod
    def of(dtype: torch.dtype, device: torch.device) -> "Precision":
        # Reading `cudnn.allow_tf32` raises once this newer switch has been set; setting it works.
        allowed = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        return Precision(dtype, dtype == torch.float32 and allowed)

    @staticmethod
    def of_matmul(dtype: torch.dtype) -> "Precision":
        allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return Precision(dtype, dtype == torch.float32 and allowed)

    @property
    def strict(self) -> bool:
        """Full float32, which the tensor cores cannot do."""
        return self.dtype == torch.float32 and not self.tf32


class Dropout(NamedTuple):
    seed: Tensor | None = None
    offset: int = 0
    threshold: int = 0
    scale: float = 1.0

    @staticmethod
    def of(rate: float, seed: Tensor | None, offset: int = 0) -> "Dropout":
        if rate == 1:
            return Dropout(seed, offset, 0, 0.0)
        return Dropout(seed, offset, int(rate * 2**32), 1 / (1 - rate))


def padded(channels: int) -> int:
    return -(-channels // TILE) * TILE


def on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """Kernels then go to the current stream of that device. Emulated kernels take CPU tensors."""
    if x.shape[2] >= MOST_FRAMES:
        raise ValueError(f"the GPU backends take fewer than {MOST_FRAMES} frames, not {x.shape[2]}")
    return torch.cuda.device(x.device) if x.is_cuda else nullcontext()
