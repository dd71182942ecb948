"""Kernel arguments and buffers that both GPU backends use."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dass_kernels.gpu import hardware
from dass_kernels.torch_internals import fp32_precision

TILE = 64
# Frame indices are 32-bit, and must leave room for a tap's offset.
MAX_FRAMES = 2**30


def tf32_switches() -> tuple[bool, bool]:
    """Whether torch allows TF32 in (convolutions, matrix products)."""
    return fp32_precision("cuda", "conv") == "tf32", fp32_precision("cuda", "matmul") == "tf32"


class Precision(NamedTuple):
    """The precision of a kernel's multiplications. Sums are always float32."""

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
    """`x` in a dtype that the kernels read: that of the products, or else float32.

    Under autocast, `x` may be in the other half-precision dtype.
    """
    return x if x.dtype == products else x.float()


def plane_size(x: Tensor, channels: int | None = None) -> int:
    """The stride, in elements, between saved activations. It aligns each to 16 bytes."""
    return (x.shape[0] * x.shape[2] * (channels or x.shape[1]) + 7) // 8 * 8


def new_ltam_weights(x: Tensor, radius: int) -> Tensor:
    """A buffer for each video's weights of lags 0 to `radius`.

    It is zeroed for an empty batch, for which no kernel is launched.
    """
    weights = x.new_empty((x.shape[0], radius + 1), dtype=torch.float64)
    return weights if x.numel() > 0 else weights.zero_()


def on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """Makes the device of `x` current. It does nothing for the CPU tensors of emulated kernels."""
    return torch.cuda.device(x.get_device()) if x.is_cuda else nullcontext()
