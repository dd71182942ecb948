"""A stage of up to 64 channels; csrc/cuda/stage.cu orders its launches."""

from typing import Any

import torch
from torch import Tensor

from dass_kernels import cuda, flat_parameters, layout
from dass_kernels.arguments import Taps
from dass_kernels.cuda.arguments import (
    PRECISIONS,
    address,
    addresses,
    batch,
    dense_float32,
    dropout,
    queue,
    view,
)
from dass_kernels.gpu.arguments import Precision
from dass_kernels.reference.stage import Stage


def empty_results(
    x: Tensor, stage: Stage, dtype: torch.dtype, last: bool, save: bool
) -> list[Tensor]:
    """Allocates the output and what backward needs: activations, packed weights, LTAM's weights."""
    videos, channels, frames = x.shape
    row = (max(channels, stage.channels, stage.out_channels) + 3) // 4 * 4
    ends = stage.has_entry + stage.has_classifier
    planes = ends + 2 * stage.depth + stage.attends
    slots = ends + stage.depth * (stage.kernel_size + (not stage.is_dual))
    return [
        layout.empty(x, last, stage.out_channels),
        x.new_empty((planes * save, videos, frames, row)),
        x.new_empty(slots * save * cuda.slot_bytes(dtype), dtype=torch.uint8),
        x.new_empty((videos, stage.attends * (stage.radius + 1)), dtype=torch.float64),
    ]


def forward(x: Tensor, *arguments: Any) -> list[Tensor]:
    inputs, (*options, dtype, channels_last, save) = arguments[:5], arguments[5:]
    if Precision.of(dtype, x.device).strict:
        raise RuntimeError(
            "this function was compiled while cuDNN could use TF32, and now it may not; call "
            "torch.compiler.reset() after changing that setting"
        )
    stage = Stage._make(options)
    results = y, *saved = empty_results(x, stage, dtype, channels_last, save)
    _call(x, y, saved, None, stage, dtype, *inputs)
    return results


def backward(grad_y: Tensor, saved: list[Tensor], *arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, (*options, dtype, channels_last, in_channels) = arguments[:5], arguments[5:]
    grad_x = layout.empty(grad_y, channels_last, in_channels)
    flat = grad_y.new_empty(sum(flat_parameters.sizes_of(inputs[0])), dtype=torch.float32)
    saved = [tensor.contiguous() for tensor in saved]
    _call(grad_x, grad_y, saved, flat, Stage._make(options), dtype, *inputs)
    return grad_x, flat


def _call(
    x: Tensor,
    y: Tensor,
    saved: list[Tensor],
    grads: Tensor | None,
    stage: Stage,
    dtype: torch.dtype,
    parameters: list[Tensor],
    lengths: Tensor | None,
    mask: Tensor | None,
    seeds: Tensor | None,
    positions: Tensor | None,
) -> None:
    (planes, packed, attention), dense = saved, dense_float32(parameters)
    table = None if positions is None else positions.expand(x.shape[0], -1, -1)
    cuda.native().stage(
        queue(x), batch(x, lengths), PRECISIONS[Precision(dtype, tf32=dtype == torch.float32)],
        view(x), view(y), addresses(dense), stage.channels,
        stage.has_softmax, stage.has_entry, stage.is_dual, stage.has_classifier,
        stage.dilations, Taps.of(stage.kernel_size, 1, stage.causal),
        dropout(stage.rate, seeds), address(mask),
        stage.attends, view(table), dropout(stage.position_rate, seeds, stage.layer_seeds),
        (stage.radius, stage.scale, stage.per_frame, address(attention)),
        *((address(planes), address(packed)) if planes.numel() else (0, 0)), address(grads),
    )  # fmt: skip
