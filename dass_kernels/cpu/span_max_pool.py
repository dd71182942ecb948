import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, batch
from dass_kernels.reference.span_max_pool import count_spans


def forward(x: Tensor, lengths: Tensor | None, dense: int, training: bool) -> tuple[Tensor, Tensor]:
    rows, count = x.float().mT.contiguous(), count_spans(x.shape[2], dense)
    y = layout.empty_spans(rows.mT, count)
    winners = x.new_empty(y.mT.shape if training else 0, dtype=torch.uint8)
    pointers = address(winners if training else None), address(rows), address(y)
    native.span_max_pool_forward(batch(x, lengths), x.shape[1], dense, *pointers)
    return y.to(x.dtype), winners


def backward(
    grad_y: Tensor, winners: Tensor, lengths: Tensor | None, clips: int, dense: int
) -> Tensor:
    rows, winners = grad_y.float().mT.contiguous(), winners.contiguous()
    grad_x = layout.empty_spans(rows.mT, clips)
    pointers = address(winners), address(rows), address(grad_x)
    native.span_max_pool_backward(batch(grad_x, lengths), grad_x.shape[1], dense, *pointers)
    return grad_x.to(grad_y.dtype)
