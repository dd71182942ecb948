from typing import Any

from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import Dropout, on_device_of


def forward(
    kernels: Any,
    x: Tensor,
    gate: Tensor | None,
    residual: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
    rate: float,
) -> Tensor:
    y = layout.empty_like(x)
    if y.numel() > 0:
        with on_device_of(x):
            kernels.drop_and_add(x, gate, residual, y, lengths, Dropout.of(rate, seed))
    return y
