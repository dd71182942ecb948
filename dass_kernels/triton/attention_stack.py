"""A stage of ASFormer's layers.

Each layer takes five launches forward and four backward. The weights' gradients come last.

Backward reads each layer's input, gated and mixed activations, queries, keys, values and attention
output, and recomputes the norm, the attention's weights and dropout.
"""

from typing import Any

import torch
from torch import Tensor

from dass_kernels import flat_parameters, layout
from dass_kernels.arguments import Taps
from dass_kernels.gpu.arguments import Dropout, Precision
from dass_kernels.reference.window_attention import Window
from dass_kernels.triton import attention_residual as kernels
from dass_kernels.triton import empty_attention_stack
from dass_kernels.triton import window_attention as attention
from dass_kernels.triton.arguments import (
    LAUNCH,
    arranged,
    block,
    count_tiles,
    mask,
    new_planes,
    on_tensor_cores,
    packed_layers,
    planes,
)
from dass_kernels.triton.weight_grads import Sources, weight_grads


class _Stack:
    """What both passes share. Its lists have a tensor for each layer."""

    def __init__(
        self,
        x: Tensor,
        saved: list[Tensor],
        keys: int,
        values: int,
        lengths: Tensor | None,
        seeds: Tensor | None,
        dilations: list[int],
        windows: list[int],
        rate: float,
        dtype: torch.dtype,
    ) -> None:
        self.flat, wide, narrow, log_sums, norms = saved
        self.x, self.lengths, self.depth = x, lengths, len(dilations)
        self.width, self.frames, self.tiles = x.shape[1], x.shape[2], (count_tiles(x),)
        self.precision = Precision.of(dtype, x.device)

        def by_layer(tensors: Any) -> list[Tensor]:
            """If nothing is saved for backward, all layers share one tensor."""
            return [tensors[layer % len(tensors)] for layer in range(self.depth)]

        self.inputs, self.gated, self.mixed = (by_layer(planes(kind, x)) for kind in wide)
        self.q, self.k, self.v, self.attended = (
            by_layer(planes(kind, x, width))
            for kind, width in zip(narrow, (keys, keys, values, values), strict=True)
        )
        self.log_sums, self.norms = by_layer(log_sums.unbind()), by_layer(norms.unbind())
        self.rows = self.flat.view(self.depth, -1)
        self.dropouts = [
            mask(Dropout.of(rate, None if seeds is None else seeds[layer]))
            for layer in range(self.depth)
        ]
        self.attention = [
            (
                lengths,
                None,
                Window(*windows[4 * layer : 4 * layer + 4]),
                keys**-0.5,
                Precision.of_matmul(dtype),
            )
            for layer in range(self.depth)
        ]
        self.narrow_sizes = {
            "C": self.width,
            "BLOCK_C": block(self.width),
            "PRECISION": on_tensor_cores(self.precision),
            **LAUNCH,
        }
        self.sizes = self.narrow_sizes | {
            "D": keys,
            "DV": values,
            "SIZE": self.rows.shape[1],
            "BLOCK_D": block(max(keys, values)),
        }
        self.tile_sums = self.flat.new_empty((*self.tiles, 2, block(self.width)))

    def dilated_weights(self, transposed: bool) -> list[Tensor]:
        weights = self.rows[:, : 3 * self.width**2].unflatten(1, (self.width, self.width, 3))
        return packed_layers(weights, self.precision.dtype, transposed)

    def add_tiles(self, result: Tensor, backward: bool) -> None:
        columns = block(self.width)
        kernels.add_tiles[len(self.x), columns // kernels.SUMMED_CHANNELS.value](
            self.tile_sums, result, self.lengths, self.frames, backward, columns, **LAUNCH
        )


def forward(
    x: Tensor,
    memory: Tensor | None,
    parameters: list[Tensor],
    lengths: Tensor | None,
    seeds: Tensor | None,
    dilations: list[int],
    windows: list[int],
    alpha: float,
    rate: float,
    dtype: torch.dtype,
    save: bool,
) -> list[Tensor]:
    keys, values, depth = len(parameters[2]), len(parameters[6]), len(dilations)
    saved = [
        flat_parameters.flatten(parameters).float(),
        *empty_attention_stack(x, keys, values, depth if save else 1, dtype),
    ]
    stack = _Stack(x, saved, keys, values, lengths, seeds, dilations, windows, rate, dtype)
    y, memory = layout.empty(x, True), None if memory is None else arranged(memory, True)
    # A layer reads other programs' frames of its input only in its first launch. So if nothing is
    # saved, its last launch may overwrite that input.
    inputs, weights = stack.inputs, stack.dilated_weights(transposed=False)
    inputs[0].copy_(x)
    biases, common = stack.rows[:, 3 * stack.width**2 :].unbind(), (lengths, stack.frames)
    for n, target in enumerate([*inputs[1:], y]):
        gated, norm, qkv = stack.gated[n], stack.norms[n], (stack.q[n], stack.k[n], stack.v[n])
        kernels.gate[stack.tiles](
            inputs[n], weights[n], biases[n], gated, stack.tile_sums, *common, dilations[n],
            **stack.narrow_sizes,
        )  # fmt: skip
        stack.add_tiles(norm, backward=False)
        kernels.project[stack.tiles](
            gated, norm, memory, stack.flat, *qkv, *common, n, **stack.sizes
        )
        attention.attend(*qkv, stack.attended[n], stack.log_sums[n], *stack.attention[n])
        kernels.finish[stack.tiles](
            inputs[n], gated, stack.attended[n], stack.flat, stack.mixed[n] if save else None,
            target, *common, n, alpha, **stack.dropouts[n], **stack.sizes,
        )  # fmt: skip
    return [y, *saved]


def backward(
    grad_y: Tensor,
    saved: list[Tensor],
    memory: Tensor | None,
    keys: int,
    values: int,
    lengths: Tensor | None,
    seeds: Tensor | None,
    dilations: list[int],
    windows: list[int],
    alpha: float,
    rate: float,
    dtype: torch.dtype,
) -> list[Tensor]:
    saved, depth = [tensor.contiguous() for tensor in saved], len(dilations)
    stack = _Stack(grad_y, saved, keys, values, lengths, seeds, dilations, windows, rate, dtype)
    weights, common = stack.dilated_weights(transposed=True), (lengths, stack.frames)

    def scratch(count: int, width: int | None = None, kind: torch.dtype = dtype) -> list[Tensor]:
        return planes(new_planes(grad_y, count, kind, width), grad_y, width)

    # The convolutions' inputs and output gradients are kept until `weight_grads` runs.
    hidden_grads, normed, out_grads, branch_grads = (scratch(depth) for _ in range(4))
    q_grads, k_grads, v_grads, out_inputs = (
        scratch(depth, n) for n in (keys, keys, values, values)
    )
    grad, mixed_grad, gated_grad = scratch(3, kind=torch.float32)
    (attended_grad,), means = scratch(1, values), stack.flat.new_empty(stack.log_sums[0].shape)
    norm_grad, table = (
        stack.flat.new_empty(stack.norms[0].shape),
        grad_y.new_empty(depth, dtype=torch.int32),
    )
    grad_x = layout.empty(grad_y, True)
    memory_grad = (
        None if memory is None else layout.empty(grad_y, True, dtype=torch.float32).zero_()
    )

    above: tuple[Any, ...] = (arranged(grad_y, True), *[None] * 7, 0)
    for n in reversed(range(depth)):
        gated, norm, qkv_grads = (
            stack.gated[n],
            stack.norms[n],
            (q_grads[n], k_grads[n], v_grads[n]),
        )
        kernels.finish_backward[stack.tiles](
            *above, grad, stack.attended[n], stack.flat, branch_grads[n], mixed_grad, out_inputs[n],
            out_grads[n], attended_grad, means, *common, n, alpha, **stack.dropouts[n],
            **stack.sizes,
        )  # fmt: skip
        attention.grads_from_means(
            stack.q[n], stack.k[n], stack.v[n], attended_grad, stack.log_sums[n], means, qkv_grads,
            *stack.attention[n],
        )  # fmt: skip
        kernels.project_backward[stack.tiles](
            gated, norm, stack.flat, *qkv_grads, mixed_grad, normed[n], gated_grad, memory_grad,
            stack.tile_sums, *common, n, **stack.sizes,
        )  # fmt: skip
        stack.add_tiles(norm_grad, backward=True)
        above = (
            grad,
            gated,
            gated_grad,
            norm,
            norm_grad,
            weights[n],
            hidden_grads[n],
            table[n],
            dilations[n],
        )
    kernels.finish_backward[stack.tiles](
        *above, grad_x, *[None] * 8, *common, 0, alpha, **mask(Dropout()), **stack.sizes
    )

    def sources(inputs: list[Tensor], grads: list[Tensor], size: int = 1) -> Sources:
        strides = (
            int(own[-1].storage_offset() - own[-2 % len(own)].storage_offset())
            for own in (inputs, grads)
        )
        x_stride, grad_stride = strides
        taps, dilated = Taps.of(size, 1, False), table if size > 1 else None
        return Sources(inputs[0], grads[0], taps, x_stride, grad_stride, dilated)

    convolutions = [
        sources(stack.inputs, hidden_grads, 3),
        sources(normed, q_grads),
        sources(normed, k_grads),
        sources(normed if memory is None else [arranged(memory, True)], v_grads),
        sources(out_inputs, out_grads),
        sources(stack.mixed, branch_grads),
    ]
    flat = weight_grads(convolutions, depth, lengths, stack.precision)
    return [flat, grad_x] if memory_grad is None else [flat, grad_x, memory_grad]
