"""Turns tensors into the addresses and strides that the compiled module takes."""

import torch
from torch import Tensor

from dass_kernels.gpu.arguments import Dropout, Precision

# As in csrc/cuda/calls.h.
_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_PRECISIONS = {
    Precision(torch.float32, tf32=False): 0,
    Precision(torch.float32, tf32=True): 1,
    Precision(torch.float16, tf32=False): 2,
    Precision(torch.bfloat16, tf32=False): 3,
}


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def view(tensor: Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return (0,) * 6
    return tensor.data_ptr(), _DTYPES[tensor.dtype], tensor.shape[1], *tensor.stride()


def stream(x: Tensor) -> tuple[int, int]:
    if not x.is_cuda:
        return 0, 0  # the emulated module of the tests
    return x.get_device(), torch.cuda.current_stream(x.device).cuda_stream


def batch(x: Tensor, lengths: Tensor | None) -> tuple[int, int, int]:
    return x.shape[0], x.shape[2], address(lengths)


def products(precision: Precision) -> int:
    return _PRECISIONS[precision]


def mask(dropout: Dropout) -> tuple[int, int, int, float]:
    return address(dropout.seed), dropout.offset, dropout.threshold, dropout.scale
