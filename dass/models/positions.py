"""The table of sines and cosines that tells frames their position."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from dass_kernels import layout

_MAX_KEPT_FRAMES = 2**16


def position_table(like: Tensor, first: int = 0) -> Tensor:
    """Sines on the even channels and cosines on the odd ones, from the frame `first`."""
    channels, frames = like.shape[1:]
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or type(like) is not Tensor
    if is_traced or first + frames > _MAX_KEPT_FRAMES:
        return _computed(channels, first, frames, like.dtype, like.device)
    size = 2 ** (first + frames - 1).bit_length()
    table = _kept(channels, size, like.dtype, like.device, layout.is_channels_last(like))
    return table[:, first : first + frames]


# Tables are never freed, since a CUDA graph may hold their address. Sizes are powers of two.
@functools.cache
def _kept(
    channels: int, frames: int, dtype: torch.dtype, device: torch.device, channels_last: bool
) -> Tensor:
    table = _computed(channels, 0, frames, dtype, torch.device("cpu"))
    # The copy waits for the device, so every stream may then read it.
    return (table.T.contiguous().T if channels_last else table).to(device)


def _computed(
    channels: int, first: int, frames: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    options: dict[str, Any] = {"dtype": torch.promote_types(dtype, torch.float32), "device": device}
    rates = torch.exp(torch.arange(0, channels, 2, **options) * (-math.log(10000) / channels))
    angles = rates[:, None] * torch.arange(first, first + frames, **options)
    return torch.stack([angles.sin(), angles.cos()], 1).flatten(0, 1)[:channels].to(dtype)
