"""The two memory layouts of a (batch, channels, frames) tensor: channels first and last."""

import torch
from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    return bool(x.stride(1) < x.stride(2))


def empty(
    x: Tensor, channels_last: bool, channels: int | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """An uninitialised dense tensor with the batch size, frames and device of `x`."""
    videos, frames = x.shape[0], x.shape[2]
    if channels is None:
        channels = x.shape[1]
    shape = (videos, channels, frames)
    if channels_last:
        return x.new_empty_strided(shape, (frames * channels, 1, channels), dtype=dtype)
    return x.new_empty(shape, dtype=dtype)


def empty_like(x: Tensor, channels: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    return empty(x, is_channels_last(x), channels, dtype)


def empty_spans(x: Tensor, count: int) -> Tensor:
    """An uninitialised channels-last tensor like `x`, but with `count` in place of its frames."""
    videos, channels, _ = x.shape
    return x.new_empty_strided((videos, channels, count), (count * channels, 1, channels))


def arrange_like(y: Tensor, x: Tensor) -> Tensor:
    return arrange(y, is_channels_last(x))


def arrange(y: Tensor, channels_last: bool) -> Tensor:
    return y.transpose(1, 2).contiguous().transpose(1, 2) if channels_last else y.contiguous()
