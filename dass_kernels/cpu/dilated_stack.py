import itertools

import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, batch, dense_float, dropout, pooled, view
from dass_kernels.taps import Taps


def forward(
    x: Tensor,
    parameters: list[Tensor],
    lengths: Tensor | None,
    mask: Tensor | None,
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
        [Taps.of(parameters[0].shape[2], dilation, causal) for dilation in dilations],
        dropout(rate, seed),
        address(mask),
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
    mask: Tensor | None,
    seed: Tensor | None,
    dilations: list[int],
    causal: bool,
    rate: float,
    dtype: torch.dtype,
    channels_last: bool,
) -> tuple[Tensor, Tensor]:
    channels = grad_y.shape[1]
    grad_y32, dense = grad_y.float(), [dense_float(parameter) for parameter in parameters]
    saved = saved.contiguous()
    grad_x = layout.empty(grad_y32, channels_last)
    sizes = [size for weight in parameters[::2] for size in (weight.numel(), channels)]
    flat = grad_x.new_empty(sum(sizes))
    native.stack_backward(
        batch(grad_y, lengths),
        channels,
        [address(parameter) for parameter in dense],
        [Taps.of(parameters[0].shape[2], dilation, causal) for dilation in dilations],
        dropout(rate, seed),
        address(mask),
        address(saved),
        view(grad_y32),
        view(grad_x),
        [address(flat) + 4 * start for start in itertools.accumulate(sizes[:-1], initial=0)],
    )
    return grad_x.to(grad_y.dtype), flat
