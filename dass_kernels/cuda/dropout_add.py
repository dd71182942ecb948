"""Only the plain tail, residual + dropout(relu(x)), comes here. Both passes are one kernel."""

from typing import Any

import torch
from torch import Tensor

from dass_kernels import cuda, layout
from dass_kernels.arguments import TailPass
from dass_kernels.cuda.arguments import batch, dropout, queue, view
from dass_kernels.reference.padding import zero_padding


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor | None,
    lengths: Tensor | None,
    frame_mask: Tensor | None,
    seed: Tensor | None,
    dtype: torch.dtype,
    channels_last: bool,
    *options: Any,
) -> list[Tensor]:
    tail = TailPass(*options)
    gate = x if tail.reads_input else None
    return [_launch(x, gate, residual, lengths, seed, tail.rate, channels_last)]


def backward(
    grad_y: Tensor,
    x: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor | None,
    lengths: Tensor | None,
    frame_mask: Tensor | None,
    seed: Tensor | None,
    dtype: torch.dtype,
    channels_last: bool,
    for_residual: bool,
    *options: Any,
) -> list[Tensor]:
    grad_x = _launch(grad_y, x, None, lengths, seed, TailPass(*options).rate, channels_last)
    if not for_residual:
        return [grad_x]
    return [grad_x, layout.arrange_like(zero_padding(grad_y, lengths), grad_y)]


def _launch(
    x: Tensor,
    gate: Tensor | None,
    residual: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
    rate: float,
    channels_last: bool,
) -> Tensor:
    """residual + dropout(x where gate > 0)."""
    y = layout.empty(x, channels_last)
    if y.numel() > 0:
        views = map(view, (x, gate, residual, y))
        cuda.native().dropout_add(queue(x), batch(x, lengths), *views, dropout(rate, seed))
    return y
