"""A stack's parameters as one flat tensor: each layer's w1, b1, w2 and b2 in turn.

Their gradients always come in this form. Given the parameters so too, autograd has one leaf for
a stage in place of forty, which on a short video saves a tenth of the step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def sizes(channels: int, kernel_size: int, depth: int) -> list[int]:
    return [channels * channels * kernel_size, channels, channels * channels, channels] * depth


def kernel_size_of(parameters: Sequence[Tensor], channels: int, depth: int) -> int:
    """`parameters` has four tensors for each layer, or is the flat one alone."""
    if len(parameters) > 1:
        return parameters[0].shape[2]
    return (len(parameters[0]) // (depth * channels) - 2) // channels - 1


def unflatten(parameters: Sequence[Tensor], channels: int, depth: int) -> list[Tensor]:
    """Four tensors for each layer, from either form."""
    if len(parameters) > 1:
        return list(parameters)
    kernel_size = kernel_size_of(parameters, channels, depth)
    pieces = parameters[0].split_with_sizes(sizes(channels, kernel_size, depth))
    return [
        piece if index % 2 else piece.view(channels, channels, 1 if index % 4 else kernel_size)
        for index, piece in enumerate(pieces)
    ]


def sizes_of(parameters: Sequence[Tensor | None]) -> list[int]:
    """Of weights and biases in turn, or flat runs of them. A missing bias has its size too."""
    counts, outs = [], 0
    for parameter in parameters:
        counts.append(outs if parameter is None else parameter.numel())
        outs = 0 if parameter is None else parameter.shape[0]
    return counts


def flatten(parameters: Sequence[Tensor | None]) -> Tensor:
    """From either form. A missing bias is zero."""
    first = parameters[0]
    assert first is not None
    if len(parameters) == 1:
        return first.contiguous()
    pairs = zip(parameters, sizes_of(parameters), strict=True)
    return torch.cat([first.new_zeros(size) if p is None else p.reshape(-1) for p, size in pairs])
