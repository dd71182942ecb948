from typing import Any

import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import Dropout, Precision, on_device_of
from dass_kernels.gpu.parameters import empty_partials, pack_biases, pack_weights
from dass_kernels.taps import Taps


def forward(
    kernels: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
    dilation: int,
    spread: int,
    causal: bool,
    rate: float,
    dtype: torch.dtype,
    channels_last: bool,
) -> Tensor:
    out_channels, _, kernel_size = weight.shape
    y = layout.empty(x, channels_last, out_channels, dtype)
    if y.numel() > 0:
        with on_device_of(x):
            kernels.convolve(
                _readable(x, dtype),
                y,
                pack_weights([weight], dtype, out_first=kernels.DEPTH_LAST),
                None if bias is None else pack_biases([bias], out_channels, x),
                lengths,
                Taps.of(kernel_size, dilation, causal, spread),
                Dropout.of(rate, seed),
                Precision.of(dtype, x.device),
                drops_output=False,
            )
    return y


def backward(
    kernels: Any,
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    lengths: Tensor | None,
    seed: Tensor | None,
    dilation: int,
    spread: int,
    causal: bool,
    rate: float,
    dtype: torch.dtype,
    for_input: bool,
    for_parameters: bool,
) -> list[Tensor]:
    out_channels, _, kernel_size = weight.shape
    size = weight.numel() + out_channels
    taps, dropout = Taps.of(kernel_size, dilation, causal, spread), Dropout.of(rate, seed)
    precision, source = Precision.of(dtype, x.device), _readable(x, dtype)
    grads = []
    with on_device_of(x):
        if for_input:
            grad_x = layout.empty_like(x, dtype=source.dtype)
            if x.numel() > 0:
                packed = pack_weights([weight], dtype, out_first=not kernels.DEPTH_LAST)
                kernels.convolve(
                    grad_y,
                    grad_x,
                    packed,
                    None,
                    lengths,
                    taps.negated(),
                    dropout,
                    precision,
                    drops_output=True,
                )
            grads.append(grad_x.to(x.dtype))
        if for_parameters and x.numel() == 0:
            grads.append(x.new_zeros(size, dtype=torch.float32))
        elif for_parameters:
            partials = empty_partials(x, out_channels, kernel_size, size)
            kernels.weight_grads(source, grad_y, partials, lengths, taps, None, dropout, precision)
            grads.append(partials.sum(0))
    return grads


def _readable(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernels read float32 or the products' dtype; autocast allows the other half type too."""
    return x if x.dtype == dtype else x.float()
