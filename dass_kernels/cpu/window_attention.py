from typing import Any

import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, batch, dropout, view


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    biases: Tensor | None,
    window: list[int],
    scale: float,
    dilation: int,
    seed: Tensor | None,
    rate: float,
) -> tuple[Tensor, Tensor]:
    tensors = [q.float(), k.float(), v.float(), layout.empty_like(v, dtype=torch.float32)]
    log_sums = q.new_zeros((q.shape[0], q.shape[2]), dtype=torch.float32)
    _call(tensors, log_sums, lengths, biases, window, scale, dilation, seed, rate).forward()
    return tensors[3].to(v.dtype), log_sums


def backward(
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
    dilation: int,
    seed: Tensor | None,
    rate: float,
) -> tuple[Tensor, ...]:
    tensors = [tensor.float() for tensor in (q, k, v, y)]
    grad_y, log_sums = grad_y.float(), log_sums.contiguous()
    grads = [layout.empty_like(tensor, dtype=torch.float32) for tensor in (q, k, v)]
    _call(tensors, log_sums, lengths, biases, window, scale, dilation, seed, rate).backward(
        view(grad_y), *map(view, grads)
    )
    return tuple(grad.to(q.dtype) for grad in grads)


def _call(
    tensors: list[Tensor],
    log_sums: Tensor,
    lengths: Tensor | None,
    biases: Tensor | None,
    window: list[int],
    scale: float,
    dilation: int,
    seed: Tensor | None,
    rate: float,
) -> Any:
    q, _, v, _ = tensors
    sizes = (batch(q, lengths), q.shape[1], v.shape[1])
    memory = (address(biases), address(log_sums), *map(view, tensors))
    # Any dilation from the number of frames on leaves each frame alone in its class.
    dilation = max(min(dilation, q.shape[2]), 1)
    return native.Attention(*sizes, window, scale, *memory, dilation, dropout(rate, seed))
