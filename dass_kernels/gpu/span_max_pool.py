"""One launch each way, on rows of channels."""

from typing import Any

import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import on_device_of
from dass_kernels.reference.span_max_pool import count_spans


def forward(
    kernels: Any, x: Tensor, lengths: Tensor | None, dense: int, training: bool
) -> tuple[Tensor, Tensor]:
    y = layout.empty_spans(x, count_spans(x.shape[2], dense))
    winners = x.new_empty(y.mT.shape if training else 0, dtype=torch.uint8)
    if y.numel() > 0:
        with on_device_of(x):
            kernels.pool(layout.arrange(x, True), y, winners if training else None, lengths, dense)
    return y, winners


def backward(
    kernels: Any, grad_y: Tensor, winners: Tensor, lengths: Tensor | None, clips: int, dense: int
) -> Tensor:
    grad_x = layout.empty_spans(grad_y, clips)
    if grad_x.numel() > 0:
        with on_device_of(grad_y):
            rows = layout.arrange(grad_y, True)
            kernels.unpool(rows, winners.contiguous(), grad_x, lengths, dense)
    return grad_x
