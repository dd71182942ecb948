import itertools
from typing import Any

from torch import Tensor

from dass_kernels import layout
from dass_kernels.arguments import Taps
from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, batch, dropout, pooled, view
from dass_kernels.reference.activation import RELU
from dass_kernels.reference.instance_norm import EPSILON


def saved_size(x: Tensor, parameters: list[Tensor], activation: int) -> int:
    """The number of floats saved for backward. csrc/cpu/attention_residual.cpp has the layout."""
    videos, channels, frames = x.shape
    widths = channels + parameters[2].shape[0] + parameters[6].shape[0]
    convolved = 0 if activation == RELU.code else channels
    return videos * (frames * (2 * widths + convolved + 1) + 2 * channels)


def forward(
    x: Tensor, memory: Tensor | None, parameters: list[Tensor], *options: Any
) -> tuple[Tensor, Tensor]:
    y, saved = (
        layout.empty(x, channels_last=True),
        pooled((saved_size(x, parameters, options[-2]),)),
    )
    parameters = [parameter.contiguous() for parameter in parameters]
    _call(x, memory, parameters, saved, *options).forward(list(map(address, parameters)), view(y))
    return y, saved


def backward(
    grad_y: Tensor,
    saved: Tensor,
    x: Tensor,
    memory: Tensor | None,
    parameters: list[Tensor],
    *options: Any,
) -> list[Tensor]:
    grad_y, grad_x = layout.arrange(grad_y, channels_last=True), layout.empty(x, True)
    grad_memory = None if memory is None else layout.empty(x, True)
    parameters, saved = [parameter.contiguous() for parameter in parameters], saved.contiguous()
    sizes = [parameter.numel() for parameter in parameters]
    flat = x.new_empty(sum(sizes))
    _call(x, memory, parameters, saved, *options).backward(
        list(map(address, parameters)),
        view(grad_y),
        view(grad_x),
        view(grad_memory),
        [address(flat) + 4 * start for start in itertools.accumulate(sizes[:-1], initial=0)],
    )
    return [flat, grad_x] if grad_memory is None else [flat, grad_x, grad_memory]


def _call(
    x: Tensor,
    memory: Tensor | None,
    parameters: list[Tensor],
    saved: Tensor,
    lengths: Tensor | None,
    mask: Tensor | None,
    biases: Tensor | None,
    seed: Tensor | None,
    dilation: int,
    window: list[int],
    alpha: float,
    rate: float,
    activation: int,
    slope: float,
) -> Any:
    key_channels, value_channels = parameters[2].shape[0], parameters[6].shape[0]
    return native.AttentionResidual(
        batch(x, lengths),
        x.shape[1],
        key_channels,
        value_channels,
        Taps.of(3, dilation, causal=False),
        window,
        key_channels**-0.5,
        alpha,
        EPSILON,
        (activation, slope),
        dropout(rate, seed),
        address(saved),
        view(x),
        view(memory),
        address(mask),
        address(biases),
    )
