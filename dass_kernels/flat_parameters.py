"""A stack's parameters as one flat tensor: each layer's w1, b1, w2 and b2 in turn.

The kernels always return parameter gradients in this form. If the parameters are flat too, autograd
tracks one leaf per stage instead of forty, which saves a tenth of a step on a short video.
Functions here take either form: the flat tensor in a list of one, or four tensors per layer.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def sizes(channels: int, kernel_size: int, depth: int) -> list[int]:
    """The number of elements of each parameter of a stack of `depth` layers."""
    return [channels * channels * kernel_size, channels, channels * channels, channels] * depth


def kernel_size_of(parameters: Sequence[Tensor], channels: int, depth: int) -> int:
    """The kernel size of the stack's dilated convolutions."""
    if len(parameters) > 1:
        return parameters[0].shape[2]
    return (len(parameters[0]) // (depth * channels) - 2) // channels - 1


def unflatten(parameters: Sequence[Tensor], channels: int, depth: int) -> list[Tensor]:
    """The parameters as four tensors per layer. Those of a flat tensor are views of it."""
    if len(parameters) > 1:
        return list(parameters)
    kernel_size = kernel_size_of(parameters, channels, depth)
    pieces = parameters[0].split_with_sizes(sizes(channels, kernel_size, depth))
    return [
        piece if index % 2 else piece.view(channels, channels, 1 if index % 4 else kernel_size)
        for index, piece in enumerate(pieces)
    ]


def sizes_of(parameters: Sequence[Tensor | None]) -> list[int]:
    """The number of elements of each tensor. A bias that is None gets its weight's out channels."""
    return [
        parameter.numel() if parameter is not None else len(parameters[index - 1])  # type: ignore[arg-type]
        for index, parameter in enumerate(parameters)
    ]


def flatten(parameters: Sequence[Tensor | None]) -> Tensor:
    """The parameters as one flat tensor. A bias that is None becomes zeros."""
    first = parameters[0]
    assert first is not None
    if len(parameters) == 1:
        return first.contiguous()
    pairs = zip(parameters, sizes_of(parameters), strict=True)
    return torch.cat([first.new_zeros(size) if p is None else p.reshape(-1) for p, size in pairs])
