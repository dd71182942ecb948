"""What the launchers of both backends take."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dass_kernels.gpu import hardware
from dass_kernels.torch_internals import fp32_precision

TILE = 64
# Frames are counted in 32 bits, and a tap may reach as far again.
MAX_FRAMES = 2**30


def tf32_switches() -> tuple[bool, bool]:
    """Whether torch's convolutions may use TF32, and its matrix products."""
    return fp32_precision("cuda", "conv") == "tf32", fp32_precision("cuda", "matmul") == "tf32"


class Precision(NamedTuple):
    """How products are taken. Sums are always float32."""

    dtype: torch.dtype
    tf32: bool

    @staticmethod
    def of(dtype: torch.dtype, device: torch.device) -> "Precision":
        allowed = tf32_switches()[0] and hardware.capability(device) >= hardware.AMPERE
        return Precision(dtype, dtype == torch.float32 and allowed)

    @staticmethod
    def of_matmul(dtype: torch.dtype) -> "Precision":
        return Precision(dtype, dtype == torch.float32 and tf32_switches()[1])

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


def convolution_input(x: Tensor, products: torch.dtype) -> Tensor:
    """The kernels read float32 or the products' dtype; autocast allows the other half type too."""
    return x if x.dtype == products else x.float()


def plane_size(x: Tensor, channels: int | None = None) -> int:
    """The elements from one saved activation to the next. Each starts on a multiple of 16 bytes."""
    return (x.shape[0] * x.shape[2] * (channels or x.shape[1]) + 7) // 8 * 8


def new_ltam_weights(x: Tensor, radius: int) -> Tensor:
    """For lags 0 to `radius` of each video. An empty batch has no launch to fill them."""
    weights = x.new_empty((x.shape[0], radius + 1), dtype=torch.float64)
    return weights if x.numel() > 0 else weights.zero_()


def on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """Kernels then go to the current stream of that device. Emulated kernels take CPU tensors."""
    return torch.cuda.device(x.get_device()) if x.is_cuda else nullcontext()
