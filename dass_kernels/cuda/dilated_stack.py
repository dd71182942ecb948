"""The general stack kernels. stage.py has faster ones for layers of up to 64 channels."""

import torch
from torch import Tensor

from dass_kernels import cuda, flat_parameters, layout
from dass_kernels.arguments import Taps
from dass_kernels.cuda.arguments import (
    address,
    addresses,
    batch,
    dense_float32,
    dropout,
    products,
    queue,
    view,
)
from dass_kernels.gpu.arguments import plane_size


def forward(
    x: Tensor,
    parameters: list[Tensor],
    lengths: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    dilations: list[int],
    causal: bool,
    ahead: bool,
    activation: int,
    slope: float,
    rate: float,
    dtype: torch.dtype,
    save: bool,
) -> tuple[Tensor, Tensor]:
    y, saved = layout.empty_like(x), x.new_empty((2 * len(dilations) * save, plane_size(x)))
    if x.numel() > 0:
        options = (lengths, mask, seed, dilations, causal, ahead, rate, dtype)
        _call(x, y, saved if save else None, None, parameters, *options)
    return y, saved


def backward(
    grad_y: Tensor,
    saved: Tensor,
    parameters: list[Tensor],
    lengths: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    dilations: list[int],
    causal: bool,
    ahead: bool,
    activation: int,
    slope: float,
    rate: float,
    dtype: torch.dtype,
    channels_last: bool,
) -> tuple[Tensor, Tensor]:
    grad_x = layout.empty(grad_y, channels_last)
    flat = grad_y.new_empty(sum(flat_parameters.sizes_of(parameters)), dtype=torch.float32)
    if grad_y.numel() == 0:
        return grad_x, flat.zero_()
    options = (lengths, mask, seed, dilations, causal, ahead, rate, dtype)
    _call(grad_x, grad_y, saved.contiguous(), flat, parameters, *options)
    return grad_x, flat


def _call(
    x: Tensor,
    y: Tensor,
    saved: Tensor | None,
    grads: Tensor | None,
    parameters: list[Tensor],
    lengths: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    dilations: list[int],
    causal: bool,
    ahead: bool,
    rate: float,
    dtype: torch.dtype,
) -> None:
    taps = Taps.of(
        flat_parameters.kernel_size_of(parameters, x.shape[1], len(dilations)),
        1,
        causal,
        ahead=ahead,
    )
    dense = dense_float32(parameters)
    cuda.native().stack(
        queue(x), batch(x, lengths), products(dtype, x), view(x), view(y),
        addresses(dense), dilations, taps, dropout(rate, seed), address(mask),
        address(saved), address(grads),
    )  # fmt: skip
