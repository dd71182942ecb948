"""Parameters as the kernels read them, and the partial sums of their gradients."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dass_kernels.gpu.arguments import TILE, padded

# About four blocks for each multiprocessor of a large card. A constant, so that the order of
# the sums is the same on every card.
_WANTED_BLOCKS = 512
_FEWEST_FRAMES_PER_SPLIT = 256


def pack_weights(weights: Sequence[Tensor], dtype: torch.dtype, *, out_first: bool) -> Tensor:
    """All their taps as (taps, out, in) or (taps, in, out), zero-padded to whole tiles."""
    joined = torch.cat(list(weights), 2) if len(weights) > 1 else weights[0]
    taps = joined.permute(2, 0, 1) if out_first else joined.permute(2, 1, 0)
    count, rows, columns = taps.shape
    packed = taps.new_empty((count, padded(rows), padded(columns)), dtype=dtype)
    if packed.shape != taps.shape:
        packed.zero_()
    packed[:, :rows, :columns] = taps
    return packed


def pack_biases(biases: Sequence[Tensor | None], channels: int, like: Tensor) -> Tensor:
    """(biases, padded channels) in float32. A missing bias is zero."""
    rows = [like.new_zeros(channels) if bias is None else bias for bias in biases]
    if channels % TILE == 0:
        return torch.stack(rows).float()
    joined = torch.stack(rows) if len(rows) > 1 else rows[0][None]
    return F.pad(joined.float(), (0, padded(channels) - channels))


def empty_partials(x: Tensor, out_channels: int, taps: int, size: int) -> Tensor:
    """(splits, size), for a launch over `taps` taps in all. Each split takes some of the frames.

    torch's sum then adds the splits, in a fixed order.
    """
    videos, in_channels, frames = x.shape
    pieces = taps * padded(in_channels) * padded(out_channels) // TILE**2
    splits = min(_WANTED_BLOCKS // pieces, videos * frames // _FEWEST_FRAMES_PER_SPLIT)
    return x.new_empty((max(splits, 1), size), dtype=torch.float32)
