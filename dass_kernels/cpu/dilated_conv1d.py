import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.arguments import Taps
from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, batch, dense_float, dropout, view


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
    out_channels, in_channels, kernel_size = weight.shape
    x32, weight32, bias32 = x.float(), dense_float(weight), dense_float(bias)
    y = layout.empty(x, channels_last, out_channels, torch.float32)
    native.conv_forward(
        batch(x, lengths),
        in_channels,
        out_channels,
        Taps(kernel_size, first, dilation, spread),
        dropout(rate, seed),
        address(weight32),
        address(bias32),
        view(x32),
        view(y),
    )
    return y.to(dtype)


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
    out_channels, in_channels, kernel_size = weight.shape
    x32, weight32, grad_y = x.float(), dense_float(weight), grad_y.float()
    grad_x = layout.empty_like(x, dtype=torch.float32) if for_input else None
    flat = x32.new_empty(weight.numel() + out_channels) if for_parameters else None
    native.conv_backward(
        batch(x, lengths),
        in_channels,
        out_channels,
        Taps(kernel_size, first, dilation, spread),
        dropout(rate, seed),
        address(weight32),
        view(x32),
        view(grad_y),
        view(grad_x),
        address(flat),
    )
    grads = [] if grad_x is None else [grad_x.to(x.dtype)]
    return grads if flat is None else [*grads, flat]
