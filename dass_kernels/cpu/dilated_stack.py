import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, batch, dense_float, dropout, pooled, taps, view


def forward(
    x: Tensor,
    parameters: list[Tensor],
    lengths: Tensor | None,
    seed: Tensor | None,
    dilations: list[int],
    causal: bool,
    rate: float,
    dtype: torch.dtype,
    save: bool,
) -> tuple[Tensor, Tensor]:
    videos, channels, frames = x.shape
    x32, dense = x.float(), [dense_float(parameter) for parameter in parameters]
    y = layout.empty_like(x, dtype=torch.float32)
    saved = pooled((len(dilations) if save else 0, 2, videos, frames, channels))
    native.stack_forward(
        batch(x, lengths),
        channels,
        [address(parameter) for parameter in dense],
        [taps(parameters[0].shape[2], dilation, causal) for dilation in dilations],
        dropout(rate, seed),
        address(saved if save else None),
        view(x32),
        view(y),
    )
    return y.to(x.dtype), saved


def backward(
    grad_y: Tensor,
    saved: Tensor,
    parameters: list[Tensor],
    lengths: Tensor | None,
    seed: Tensor | None,
    dilations: list[int],
    causal: bool,
    rate: float,
    dtype: torch.dtype,
    channels_last: bool,
) -> tuple[Tensor, list[Tensor]]:
    channels = grad_y.shape[1]
    grad_y32, dense = grad_y.float(), [dense_float(parameter) for parameter in parameters]
    saved = saved.contiguous()
    grad_x = layout.empty(grad_y32, channels_last)
    grads = [
        grad_x.new_empty(shape) for weight in parameters[::2] for shape in (weight.shape, channels)
    ]
    native.stack_backward(
        batch(grad_y, lengths),
        channels,
        [address(parameter) for parameter in dense],
        [taps(parameters[0].shape[2], dilation, causal) for dilation in dilations],
        dropout(rate, seed),
        address(saved),
        view(grad_y32),
        view(grad_x),
        [address(grad) for grad in grads],
    )
    return grad_x.to(grad_y.dtype), grads
