"""Three launches each way: correlate, turn the sums into filter taps, and filter."""

from typing import Any

import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import on_device_of


def forward(
    kernels: Any, x: Tensor, lengths: Tensor | None, radius: int, scale: float, per_frame: bool
) -> tuple[Tensor, Tensor]:
    attention = x.new_empty((x.shape[0], radius + 1), dtype=torch.float64)
    if x.numel() == 0:
        attention.zero_()
    return _run(kernels, x, None, attention, lengths, scale, per_frame), attention


def backward(
    kernels: Any,
    grad_y: Tensor,
    x: Tensor,
    attention: Tensor,
    lengths: Tensor | None,
    scale: float,
    per_frame: bool,
) -> Tensor:
    return _run(kernels, x, grad_y, attention.contiguous(), lengths, scale, per_frame)


def _run(
    kernels: Any,
    x: Tensor,
    grad_y: Tensor | None,
    attention: Tensor,
    lengths: Tensor | None,
    scale: float,
    per_frame: bool,
) -> Tensor:
    result = layout.empty_like(x)
    if x.numel() == 0:
        return result
    videos, channels, frames = x.shape
    radius, backward = attention.shape[1] - 1, grad_y is not None
    lags = 2 * radius + 1 if backward else radius + 1
    rows = kernels.partial_rows(frames, channels, radius, backward)
    partials = x.new_empty((videos, rows, lags), dtype=torch.float32)
    sums = x.new_empty((videos, lags), dtype=torch.float64)
    taps = x.new_empty((videos, 2, radius + 1), dtype=torch.float32)
    with on_device_of(x):
        kernels.correlate(x, grad_y, partials, lengths, radius)
        kernels.make_taps(x, partials, sums, attention, taps, lengths, scale, per_frame, backward)
        if grad_y is None:
            kernels.apply_taps(x, None, result, taps, lengths)
        else:
            kernels.apply_taps(grad_y, x, result, taps, lengths)
    return result
