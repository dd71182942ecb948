import torch
from torch import Tensor

from dass_kernels import cuda, layout
from dass_kernels.arguments import Taps
from dass_kernels.cuda.arguments import (
    address,
    addresses,
    batch,
    dense_float32,
    dropout,
    products,
    queue,
    view,
)
from dass_kernels.gpu.arguments import convolution_input


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
    first: int,
    dilation: int,
    spread: int,
    rate: float,
    dtype: torch.dtype,
    channels_last: bool,
) -> Tensor:
    y = layout.empty(x, channels_last, weight.shape[0], dtype)
    if y.numel() > 0:
        x, parameters = convolution_input(x, dtype), dense_float32([weight, bias])
        cuda.native().convolution(
            queue(x), batch(x, lengths), products(dtype, x), view(x), view(y),
            addresses(parameters), Taps(weight.shape[2], first, dilation, spread),
            dropout(rate, seed), view(None), 0,
        )  # fmt: skip
    return y


def backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    lengths: Tensor | None,
    seed: Tensor | None,
    first: int,
    dilation: int,
    spread: int,
    rate: float,
    dtype: torch.dtype,
    for_input: bool,
    for_parameters: bool,
) -> list[Tensor]:
    source, parameters = (
        convolution_input(x, dtype),
        dense_float32([weight, None]) if for_input else [],
    )
    grad_x = layout.empty_like(x, dtype=source.dtype) if for_input else None
    size = weight.numel() + weight.shape[0]
    flat = x.new_empty(size, dtype=torch.float32) if for_parameters else None
    if x.numel() > 0:
        cuda.native().convolution(
            queue(x), batch(x, lengths), products(dtype, x), view(grad_x), view(grad_y),
            addresses(parameters), Taps(weight.shape[2], first, dilation, spread),
            dropout(rate, seed), view(source), address(flat),
        )  # fmt: skip
    elif flat is not None:
        flat.zero_()
    return ([] if grad_x is None else [grad_x.to(x.dtype)]) + ([] if flat is None else [flat])
