"""A stage of ASFormer's layers.

Each layer takes five launches forward and four backward. The weights' gradients come last.

Backward reads each layer's input, gated and mixed activations, queries, keys, values and attention
output, and recomputes the norm, the attention's weights and dropout.
"""

from typing import Any

import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.arguments import Taps
from dass_kernels.gpu.arguments import Dropout, Precision, plane_size
from dass_kernels.torch_internals import flatten_tensors
from dass_kernels.triton import empty_attention_stack, window_attention
from dass_kernels.triton.arguments import (
    LAUNCH,
    arranged,
    block,
    ceil_div,
    count_tiles,
    mask,
    on_tensor_cores,
    packed_layers,
)
from dass_kernels.triton.attention_planes import attend_layer, attend_layer_backward
from dass_kernels.triton.attention_residual import SUMMED_CHANNELS, add_tiles, finish, gate, project
from dass_kernels.triton.attention_residual_backward import finish_backward, project_backward
from dass_kernels.triton.repeated import Repeated
from dass_kernels.triton.weight_grads import Sources, weight_grads


class _Stack:
    """The grids and the runs of arguments that all layers share, in both passes."""

    def __init__(
        self,
        x: Tensor,
        saved: list[Tensor],
        keys: int,
        values: int,
        lengths: Tensor | None,
        frame_mask: Tensor | None,
        depth: int,
        dtype: torch.dtype,
        activation: tuple[float, int],
    ) -> None:
        flat, (_, width, frames), rows = saved[0], x.shape, plane_size(x, 1)
        self.shape, self.rows, self.layers = x.shape, rows, flat.view(depth, -1)
        self.precision, self.columns = Precision.of(dtype, x.device), block(width)
        self.lengths, self.biases = lengths, None if frame_mask is None else saved[-1]
        self.tiles = (count_tiles(x), 1, 1)
        self.attention_tiles = count_tiles(x, window_attention.BLOCK_T.value)
        self.tile_sums = flat.new_empty((self.tiles[0], 2, self.columns))
        size, products = self.layers.shape[1], on_tensor_cores(self.precision)
        self.for_gate = (lengths, frames, rows, *activation, width, size, self.columns, products)
        self.for_layer = (
            lengths, frame_mask, frames, rows, *activation, width, keys, values, size,
            self.columns, block(max(keys, values)), products,
        )  # fmt: skip
        self.for_attention = (
            lengths, self.biases, frames, rows, keys**-0.5, keys, values,
            on_tensor_cores(Precision.of_matmul(dtype)),
        )  # fmt: skip

    def on_tiles(self, kernel: Any, *own: Any) -> Repeated:
        return Repeated(kernel, self.tiles, *own, *self.for_layer, **LAUNCH)

    def attention(self, kernel: Any, channels: int, roles: int, *own: Any) -> Repeated:
        grid = self.attention_tiles, ceil_div(channels, window_attention.BLOCK_N.value), roles
        return Repeated(kernel, grid, *own, *self.for_attention, num_stages=2, **LAUNCH)

    def sums_into(self, result: Tensor, backward: bool) -> Repeated:
        videos, _, frames = self.shape
        grid = videos, self.columns // SUMMED_CHANNELS.value, 1
        shared = (self.tile_sums, result, self.lengths, frames, backward, self.columns)
        return Repeated(add_tiles, grid, *shared, **LAUNCH)

    def dilated_weights(self, transposed: bool) -> Tensor:
        width = self.shape[1]
        weights = self.layers[:, : 3 * width**2].view(-1, width, width, 3)
        return packed_layers(weights, self.precision.dtype, transposed)

    def plane(self, buffer: Tensor, index: int, width: int) -> Tensor:
        videos, _, frames = self.shape
        start = buffer.storage_offset() + index * buffer.shape[1]
        return buffer.as_strided((videos, width, frames), (frames * width, 1, width), start)


def _dropout(rate: float, seeds: Tensor | None) -> tuple[Tensor | None, int, float]:
    options = mask(Dropout.of(rate, seeds))
    return seeds, options["threshold"], options["keep_scale"]


def forward(
    x: Tensor,
    memory: Tensor | None,
    parameters: list[Tensor],
    lengths: Tensor | None,
    frame_mask: Tensor | None,
    seeds: Tensor | None,
    dilations: list[int],
    windows: list[int],
    alpha: float,
    activation: int,
    slope: float,
    rate: float,
    dtype: torch.dtype,
    save: bool,
) -> list[Tensor]:
    keys, values, depth = parameters[2].shape[0], parameters[6].shape[0], len(dilations)
    saved = [
        flatten_tensors(parameters).float(),
        *empty_attention_stack(
            x, keys, values, depth if save else 1, dtype, frame_mask is not None
        ),
    ]
    flat, wide, narrow, log_sums, norms, _ = saved
    stack = _Stack(x, saved, keys, values, lengths, frame_mask, depth, dtype, (slope, activation))
    y, memory = layout.empty(x, True), None if memory is None else arranged(memory, True)
    of_gate = (wide, stack.dilated_weights(transposed=False), flat, stack.tile_sums)
    run_gate = Repeated(gate, stack.tiles, *of_gate, *stack.for_gate, **LAUNCH)
    run_sums = stack.sums_into(norms, backward=False)
    run_project = stack.on_tiles(project, wide, narrow, norms, memory, flat, stack.biases)
    run_attention = stack.attention(attend_layer, values, 1, narrow, log_sums)
    options = (save, alpha, *_dropout(rate, seeds))
    finish_inner, finish_last = (
        stack.on_tiles(finish, wide, narrow, flat, target, *options) for target in (wide, y)
    )
    stack.plane(wide, 0, x.shape[1]).copy_(x)
    for n, step in enumerate(dilations):
        slot = n * save
        run_gate(n, slot, step)
        run_sums(slot)
        run_project(n, slot)
        run_attention(slot, *windows[4 * n : 4 * n + 4])
        if n < depth - 1:
            # A layer reads other programs' frames of its input only in its first launch. So if
            # nothing is saved, its last launch may overwrite that input.
            finish_inner(n, slot, 3 * (n + 1) * save)
        else:
            finish_last(n, slot, 0)
    return [y, *saved]


def backward(
    grad_y: Tensor,
    saved: list[Tensor],
    memory: Tensor | None,
    keys: int,
    values: int,
    lengths: Tensor | None,
    frame_mask: Tensor | None,
    seeds: Tensor | None,
    dilations: list[int],
    windows: list[int],
    alpha: float,
    activation: int,
    slope: float,
    rate: float,
    dtype: torch.dtype,
) -> list[Tensor]:
    saved, depth = [tensor.contiguous() for tensor in saved], len(dilations)
    flat, wide, narrow, log_sums, norms, _ = saved
    stack = _Stack(
        grad_y, saved, keys, values, lengths, frame_mask, depth, dtype, (slope, activation)
    )
    weights, width = stack.dilated_weights(transposed=True), grad_y.shape[1]

    # The convolutions' inputs and output gradients are kept until `weight_grads` runs.
    wide_grads = narrow.new_empty((4 * depth, wide.shape[1]))
    narrow_grads = narrow.new_empty(narrow.shape)
    passing = narrow.new_empty((1 if frame_mask is None else 2, narrow.shape[1]))
    grad, mixed_grad, gated_grad = wide.new_empty((3, wide.shape[1])).unbind()
    means, norm_grad = flat.new_empty(stack.rows), flat.new_empty(norms.shape[1])
    table, grad_x = flat.new_empty(depth, dtype=torch.int32), layout.empty(grad_y, True)
    memory_grad = (
        None if memory is None else layout.empty(grad_y, True, dtype=torch.float32).zero_()
    )

    of_gate = (wide, gated_grad, norms, norm_grad, weights, table)
    of_finish = (narrow, narrow_grads, passing, flat, mixed_grad, means)
    no_gate, no_finish = [None] * len(of_gate), [None] * len(of_finish)
    finishing = (*of_finish, alpha, *_dropout(rate, seeds))
    finish_last = stack.on_tiles(
        finish_backward, arranged(grad_y, True), grad, wide_grads, *no_gate, *finishing
    )
    finish_inner = stack.on_tiles(finish_backward, grad, grad, wide_grads, *of_gate, *finishing)
    gate_first = stack.on_tiles(
        finish_backward, grad, grad_x, wide_grads, *of_gate, *no_finish, alpha, *_dropout(0, None)
    )
    run_attention = stack.attention(
        attend_layer_backward, max(keys, values), 2, narrow, narrow_grads, passing, log_sums, means
    )
    run_project = stack.on_tiles(
        project_backward, wide, wide_grads, narrow_grads, passing, norms, flat, mixed_grad,
        gated_grad, memory_grad, stack.tile_sums,
    )  # fmt: skip
    run_sums = stack.sums_into(norm_grad, backward=True)
    for n in reversed(range(depth)):
        if n < depth - 1:
            finish_inner(n, dilations[n + 1])
        else:
            finish_last(n, 0)
        run_attention(n, *windows[4 * n : 4 * n + 4])
        run_project(n)
        run_sums(0)
    gate_first(-1, dilations[0])

    def planes(buffer: Tensor, *widths: int) -> list[tuple[Tensor, int]]:
        """The first layer's planes, each with the stride to the next layer's."""
        stride = len(widths) * buffer.shape[1]
        return [(stack.plane(buffer, index, own), stride) for index, own in enumerate(widths)]

    def sources(x: tuple[Tensor, int], grad: tuple[Tensor, int], size: int = 1) -> Sources:
        dilated = table if size > 1 else None
        return Sources(x[0], grad[0], Taps.of(size, 1, False), x[1], grad[1], dilated)

    inputs, _, mixed = planes(wide, *[width] * 3)
    hidden_grads, normed, out_grads, branch_grads = planes(wide_grads, *[width] * 4)
    q_grads, k_grads, v_grads, out_inputs = planes(narrow_grads, keys, keys, values, values)
    convolutions = [
        sources(inputs, hidden_grads, 3),
        sources(normed, q_grads),
        sources(normed, k_grads),
        sources(normed if memory is None else (arranged(memory, True), 0), v_grads),
        sources(out_inputs, out_grads),
        sources(mixed, branch_grads),
    ]
    flat = weight_grads(convolutions, depth, lengths, stack.precision)
    return [flat, grad_x] if memory_grad is None else [flat, grad_x, memory_grad]
