"""Turns tensors into the addresses and strides that the compiled module takes.

An address does not keep its tensor alive, so the caller must hold each tensor until the kernel
returns.
"""

import math

import torch
from torch import Tensor

from dass_kernels.cpu import native


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def view(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0, 0) if tensor is None else (tensor.data_ptr(), *tensor.stride())


def batch(x: Tensor, lengths: Tensor | None) -> tuple[int, int, int, int]:
    return x.shape[0], x.shape[2], address(lengths), torch.get_num_threads()


def dropout(rate: float, seed: Tensor | None) -> tuple[float, int]:
    return rate, 0 if seed is None else int(seed)


def dense_float(parameter: Tensor | None) -> Tensor | None:
    # This test is several times faster than a conversion that changes nothing.
    if parameter is None or (parameter.dtype is torch.float32 and parameter.is_contiguous()):
        return parameter
    return parameter.float().contiguous()


def pooled(shape: tuple[int, ...]) -> Tensor:
    """An uninitialised float32 tensor in the kernels' reused memory."""
    size = math.prod(shape)
    if size == 0:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    return torch.frombuffer(native.Memory(4 * size), dtype=torch.float32).view(shape)
