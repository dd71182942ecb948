import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, batch, view


def forward(
    x: Tensor, lengths: Tensor | None, radius: int, scale: float, per_frame: bool
) -> tuple[Tensor, Tensor]:
    x32, y = x.float(), layout.empty_like(x, dtype=torch.float32)
    attention = x.new_empty((x.shape[0], radius + 1), dtype=torch.float64)
    native.ltam_forward(
        batch(x, lengths),
        x.shape[1],
        radius,
        scale,
        per_frame,
        address(attention),
        view(x32),
        view(y),
    )
    return y.to(x.dtype), attention


def backward(
    grad_y: Tensor,
    x: Tensor,
    attention: Tensor,
    lengths: Tensor | None,
    scale: float,
    per_frame: bool,
) -> Tensor:
    x32, grad_y, attention = x.float(), grad_y.float(), attention.contiguous()
    grad_x = layout.empty_like(x, dtype=torch.float32)
    native.ltam_backward(
        batch(x, lengths),
        x.shape[1],
        attention.shape[1] - 1,
        scale,
        per_frame,
        address(attention),
        view(x32),
        view(grad_y),
        view(grad_x),
    )
    return grad_x.to(x.dtype)
