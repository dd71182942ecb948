"""The dropout mask of every fused backend, as a function of (seed, offset, element).

The reference ops themselves use PyTorch's dropout, which is faster than this in plain PyTorch.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_GOLDEN = 0x9E3779B97F4A7C15
_LOW_32 = 2**32 - 1
_LOW_64 = 2**64 - 1


# drop(x, offset) applies dropout. `offset` is the layer's index in its stack.
Drop = Callable[[Tensor, int], Tensor]


def dropout_of(rate: float, seed: Tensor | None = None) -> Drop:
    """PyTorch's dropout or, given a seed, the dropout of the fused backends."""
    if seed is None:
        return lambda x, offset: F.dropout(x, rate)
    return lambda x, offset: x * keep_mask(int(seed), offset, x.shape, rate) / (1 - rate)


def keep_mask(seed: int, offset: int, shape: Sequence[int], rate: float) -> Tensor:
    """True where an element survives."""
    videos, channels, frames = shape
    stream = _mix64(seed + _GOLDEN * (offset + 1))
    channel_keys = _keys(stream, channels)
    mask = torch.empty(shape, dtype=torch.bool)
    for video in range(videos):
        frame_keys = _keys(_mix64(stream + _GOLDEN * (video + 1)), frames)
        mask[video] = _mix32(channel_keys[:, None] + frame_keys) >= int(rate * 2**32)
    return mask


def _keys(key: int, count: int) -> Tensor:
    return _mix32(_mix32(torch.arange(count) + (key & _LOW_32)) ^ (key >> 32))


def _mix64(z: int) -> int:
    """The finaliser of SplitMix64."""
    z &= _LOW_64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _LOW_64
    z = (z ^ z >> 27) * 0x94D049BB133111EB & _LOW_64
    return z ^ z >> 31


def _mix32(z: Tensor) -> Tensor:
    """Wellons's lowbias32 hash without its last shift, which leaves the high bits as they are."""
    z = z & _LOW_32
    z = (z ^ z >> 16) * 0x7FEB352D & _LOW_32
    return (z ^ z >> 15) * 0x846CA68B & _LOW_32
