"""One launch forward. Backward has one for the queries and one for the keys and values."""

from typing import Any

import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import Precision, on_device_of
from dass_kernels.reference.window_attention import Window


def forward(
    kernels: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    biases: Tensor | None,
    window: list[int],
    scale: float,
) -> tuple[Tensor, Tensor]:
    y, log_sums = layout.empty_like(v), q.new_empty((q.shape[0], q.shape[2]), dtype=torch.float32)
    if y.numel() > 0:
        with on_device_of(q):
            options = (lengths, biases, Window(*window), scale, Precision.of_matmul(q.dtype))
            kernels.attend(q, k, v, y, log_sums, *options)
    return y, log_sums


def backward(
    kernels: Any,
    grad_y: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    log_sums: Tensor,
    lengths: Tensor | None,
    biases: Tensor | None,
    window: list[int],
    scale: float,
) -> tuple[Tensor, ...]:
    grads = tuple(layout.empty_like(tensor) for tensor in (q, k, v))
    if y.numel() > 0:
        with on_device_of(q):
            options = (lengths, biases, Window(*window), scale, Precision.of_matmul(q.dtype))
            kernels.attention_grads(q, k, v, y, log_sums.contiguous(), grad_y, grads, *options)
    return grads
