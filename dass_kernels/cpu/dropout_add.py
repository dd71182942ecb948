from typing import Any

import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.arguments import TailPass
from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, batch, dense_float, view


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
    tail, channels, x, residual = TailPass(*options), x.shape[1], _float(x), _float(residual)
    results = [layout.empty(x, channels_last, channels // (1 + tail.gated), torch.float32)]
    given = moments is not None
    if tail.has_moments and not given:
        results.append(moments := tail.new_moments(x))
    dense = dense_float(weight), dense_float(bias), moments, dense_float(frame_mask)
    native.tail_forward(
        batch(x, lengths), channels, options, 0 if seed is None else int(seed),
        tuple(map(address, dense)), view(x), view(residual), given, view(results[0]),
    )  # fmt: skip
    return _with_first_as(dtype, results)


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
    channels = grad_y.shape[1] if x is None else x.shape[1]
    incoming, x, residual = _float(grad_y), _float(x), _float(residual)
    grad_x = layout.empty(incoming, channels_last, channels)
    grad_residual = layout.empty_like(incoming) if for_residual else None
    flat = None if weight is None and bias is None else incoming.new_empty(2 * channels)
    dense = dense_float(weight), dense_float(bias), moments, dense_float(frame_mask)
    native.tail_backward(
        batch(grad_y, lengths), channels, options, 0 if seed is None else int(seed),
        tuple(map(address, dense)), view(x), view(residual), view(incoming), view(grad_x),
        view(grad_residual), address(flat),
    )  # fmt: skip
    if grad_residual is not None and incoming is not grad_y:
        grad_residual = grad_residual.to(grad_y.dtype)
    return _with_first_as(dtype, [u for u in (grad_x, grad_residual, flat) if u is not None])


def _float(x: Any) -> Any:
    # This test is several times faster than a conversion that changes nothing.
    return x if x is None or x.dtype is torch.float32 else x.float()


def _with_first_as(dtype: torch.dtype, results: list[Tensor]) -> list[Tensor]:
    return results if dtype is torch.float32 else [results[0].to(dtype), *results[1:]]
