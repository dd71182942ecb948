import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import batch, dropout, view


def forward(
    x: Tensor,
    gate: Tensor | None,
    residual: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
    rate: float,
) -> Tensor:
    inputs = [u if u is None else layout.arrange_like(u.float(), x) for u in (x, gate, residual)]
    y = layout.empty_like(x, dtype=torch.float32)
    native.dropout_add(
        batch(x, lengths),
        x.shape[1],
        layout.is_channels_last(x),
        dropout(rate, seed),
        *map(view, inputs),
        view(y),
    )
    return y.to(x.dtype)
