import itertools

import torch
from torch import Tensor

from dass_kernels import flat_parameters, layout
from dass_kernels.arguments import Taps
from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, batch, dense_float, dropout, pooled, view


def forward(
    x: Tensor,
    parameters: list[Tensor],
    lengths: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    dilations: list[int],
    causal: bool,
    ahead: bool,
    activation: int,
    slope: float,
    rate: float,
    dtype: torch.dtype,
    save: bool,
) -> tuple[Tensor, Tensor]:
    videos, channels, frames = x.shape
    kernel_size = flat_parameters.kernel_size_of(parameters, channels, len(dilations))
    x32, dense = x.float(), [dense_float(parameter) for parameter in parameters]
    y = layout.empty_like(x, dtype=torch.float32)
    saved = pooled((len(dilations) if save else 0, 2, videos, frames, channels))
    native.stack_forward(
        batch(x, lengths),
        channels,
        _addresses(dense, flat_parameters.sizes(channels, kernel_size, len(dilations))),
        [Taps.of(kernel_size, dilation, causal, ahead=ahead) for dilation in dilations],
        (activation, slope),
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
    ahead: bool,
    activation: int,
    slope: float,
    rate: float,
    dtype: torch.dtype,
    channels_last: bool,
) -> tuple[Tensor, Tensor]:
    channels = grad_y.shape[1]
    kernel_size = flat_parameters.kernel_size_of(parameters, channels, len(dilations))
    grad_y32, dense = grad_y.float(), [dense_float(parameter) for parameter in parameters]
    saved = saved.contiguous()
    grad_x = layout.empty(grad_y32, channels_last)
    sizes = flat_parameters.sizes(channels, kernel_size, len(dilations))
    flat = grad_x.new_empty(sum(sizes))
    native.stack_backward(
        batch(grad_y, lengths),
        channels,
        _addresses(dense, sizes),
        [Taps.of(kernel_size, dilation, causal, ahead=ahead) for dilation in dilations],
        (activation, slope),
        dropout(rate, seed),
        address(mask),
        address(saved),
        view(grad_y32),
        view(grad_x),
        _addresses([flat], sizes),
    )
    return grad_x.to(grad_y.dtype), flat


def _addresses(parameters: list[Tensor | None], sizes: list[int]) -> list[int]:
    if len(parameters) > 1:
        return [address(parameter) for parameter in parameters]
    first = address(parameters[0])
    return [first + 4 * start for start in itertools.accumulate(sizes[:-1], initial=0)]
