"""Turns tensors into the addresses and strides that the compiled module takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dass_kernels import cuda, flat_parameters
from dass_kernels.gpu.arguments import Dropout, Precision
from dass_kernels.torch_internals import current_raw_stream

# As in csrc/cuda/calls.h.
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
PRECISIONS = {
    Precision(torch.float32, tf32=False): 0,
    Precision(torch.float32, tf32=True): 1,
    Precision(torch.float16, tf32=False): 2,
    Precision(torch.bfloat16, tf32=False): 3,
}


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def view(tensor: Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return (0,) * 6
    return tensor.data_ptr(), DTYPES[tensor.dtype], tensor.shape[1], *tensor.stride()


def queue(x: Tensor) -> tuple[int, int, Any]:
    """The device index and current stream of `x`, and a function that allocates scratch memory."""
    index = cuda.index_of(x.device)
    stream = current_raw_stream(index) if x.is_cuda else 0
    return index, stream, lambda size: x.new_empty((size,), dtype=torch.uint8)


def batch(x: Tensor, lengths: Tensor | None) -> tuple[int, int, int]:
    return x.shape[0], x.shape[2], address(lengths)


def products(dtype: torch.dtype, x: Tensor) -> int:
    return PRECISIONS[Precision.of(dtype, x.device)]


def dropout(rate: float, seed: Tensor | None, index: int = 0) -> tuple[int, int, int, float]:
    """The kernels' dropout arguments, using the seed at `index`."""
    if seed is None or rate == 0:
        return 0, 0, 0, 1.0
    return seed.data_ptr() + index * seed.itemsize, *Dropout.of(rate, seed)[1:]


def dense_float32(parameters: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """The parameters themselves if all are contiguous float32, and otherwise one flat copy."""
    for parameter in parameters:
        if parameter is not None and not (
            parameter.dtype is torch.float32 and parameter.is_contiguous()
        ):
            return [flat_parameters.flatten(parameters).float()]
    return parameters
