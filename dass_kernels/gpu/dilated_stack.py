"""Forward is a launch per layer. Backward is that and one more, then one for all the weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dass_kernels import joined, layout
from dass_kernels.gpu.arguments import TILE, Dropout, Precision, on_device_of
from dass_kernels.gpu.parameters import empty_partials, pack_biases, pack_weights
from dass_kernels.taps import Taps


class LayerAbove(NamedTuple):
    """The layer whose input gradient a backward launch finishes."""

    hidden_grad: Tensor
    weights: Tensor
    taps: Taps


class OwnLayer(NamedTuple):
    """The layer that it then takes back through its mask, dropout, 1×1 and ReLU."""

    hidden: Tensor
    weights: Tensor
    dropout: Dropout
    mask: Tensor | None
    branch_grad: Tensor
    hidden_grad: Tensor
    # The launch stores its dilation here for the weights' launch. Copying a table from the host
    # could not be captured in a graph.
    dilation: int
    dilation_slot: Tensor


def forward(
    kernels: Any,
    x: Tensor,
    parameters: list[Tensor],
    lengths: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    dilations: list[int],
    causal: bool,
    rate: float,
    dtype: torch.dtype,
    save: bool,
) -> tuple[Tensor, Tensor]:
    channels = x.shape[1]
    parameters = joined.apart(parameters, channels, len(dilations))
    depth, kernel_size = len(dilations), parameters[0].shape[2]
    y = layout.empty_like(x)
    saved = x.new_empty((2 * depth if save else 0, plane_size(x)))
    if x.numel() == 0:
        return y, saved

    precision = Precision.of(dtype, x.device)
    inputs: list[Tensor]
    hiddens: list[Tensor] | list[None]
    if save:
        planes = _planes(saved, x)
        inputs, hiddens = planes[::2], planes[1::2]
    else:
        # Layers take turns with two buffers, and a narrow hidden tile never leaves the chip.
        spare = [layout.empty(x, channels_last=True) for _ in range(min(2, depth - 1))]
        inputs = [x, *(spare[layer % 2] for layer in range(depth - 1))]
        on_chip = channels <= TILE and not precision.strict
        hiddens = [None] * depth if on_chip else [layout.empty(x, True)] * depth
    sources, targets = [x, *inputs[1:]], [*inputs[1:], y]

    with on_device_of(x):
        weights = pack_weights(parameters[::2], dtype, out_first=kernels.DEPTH_LAST).chunk(depth)
        biases = pack_biases(parameters[1::2], channels, x).chunk(depth)
        for layer, dilation in enumerate(dilations):
            kernels.layer_forward(
                sources[layer],
                targets[layer],
                inputs[0] if save and layer == 0 else None,
                hiddens[layer],
                weights[layer],
                biases[layer],
                lengths,
                Taps.of(kernel_size, dilation, causal),
                Dropout.of(rate, seed, layer),
                mask,
                precision,
            )
    return y, saved


def backward(
    kernels: Any,
    grad_y: Tensor,
    saved: Tensor,
    parameters: list[Tensor],
    lengths: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    dilations: list[int],
    causal: bool,
    rate: float,
    dtype: torch.dtype,
    channels_last: bool,
) -> tuple[Tensor, Tensor]:
    channels = grad_y.shape[1]
    parameters = joined.apart(parameters, channels, len(dilations))
    depth, kernel_size = len(dilations), parameters[0].shape[2]
    size = depth * channels * (channels * (kernel_size + 1) + 2)
    grad_x = layout.empty(grad_y, channels_last)
    if grad_y.numel() == 0:
        return grad_x, grad_y.new_zeros(size, dtype=torch.float32)

    # Beside each saved input is the gradient of the convolution that read it.
    saved = saved.contiguous()
    activations, grads = (
        _planes(saved, grad_y),
        _planes(saved.new_empty(saved.shape, dtype=dtype), grad_y),
    )
    spare = [layout.empty(grad_y, channels_last=True) for _ in range(min(2, depth))]
    dilation_table = grad_y.new_empty(depth, dtype=torch.int32)
    precision = Precision.of(dtype, grad_y.device)
    with on_device_of(grad_y):
        packed = pack_weights(parameters[::2], dtype, out_first=not kernels.DEPTH_LAST)
        weights = packed.chunk(depth)
        upstream, above = grad_y, None
        for layer in reversed(range(depth)):
            own = OwnLayer(
                activations[2 * layer + 1],
                weights[layer][kernel_size],
                Dropout.of(rate, seed, layer),
                mask,
                grads[2 * layer + 1],
                grads[2 * layer],
                dilations[layer],
                dilation_table[layer],
            )
            grad = None if above is None and mask is None else spare[layer % 2]
            kernels.layer_backward(upstream, grad, above, own, lengths, precision)
            upstream = upstream if grad is None else grad
            taps = Taps.of(kernel_size, dilations[layer], causal).negated()
            above = LayerAbove(own.hidden_grad, weights[layer], taps)
        kernels.layer_backward(upstream, grad_x, above, None, lengths, precision)

        partials = empty_partials(grad_y, channels, len(packed), size)
        kernels.weight_grads(
            activations[0],
            grads[0],
            partials,
            lengths,
            Taps.of(kernel_size, 1, causal),
            dilation_table,
            Dropout(),
            precision,
        )
        return grad_x, partials.sum(0)


def plane_size(x: Tensor) -> int:
    """The elements from one saved activation to the next. Each starts on a multiple of 16 bytes."""
    return (x.numel() + 7) // 8 * 8


def _planes(buffer: Tensor, like: Tensor) -> list[Tensor]:
    """Each row of `buffer` as a channels-last tensor with the shape of `like`."""
    return list(buffer[:, : like.numel()].unflatten(1, like.mT.shape).mT.unbind())
