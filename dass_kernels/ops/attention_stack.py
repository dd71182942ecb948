"""All the ASFormer layers of one stage as one op, on the `triton` backend.

If that op cannot run, `try_attention_stack` returns None and the caller runs the layers in turn.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dass_kernels import dispatch, layout
from dass_kernels.gpu import first_use
from dass_kernels.gpu.variant import Variant
from dass_kernels.ops import checks, library
from dass_kernels.ops.window_attention import Blocks, checked_window
from dass_kernels.reference import attention_residual as reference
from dass_kernels.reference.activation import Activation
from dass_kernels.reference.attention_residual import Convolution, convolution_shapes
from dass_kernels.reference.dropout import dropout_of
from dass_kernels.triton import empty_attention_stack


def try_attention_stack(
    x: Tensor,
    layers: Sequence[Sequence[Convolution]],
    block_sizes: Sequence[int],
    memory: Tensor | None,
    alpha: float,
    blocks: Blocks,
    rate: float,
    lengths: Tensor | None,
    mask: Tensor | None,
    activation: Activation,
) -> Tensor | None:
    """`attention_layers` as one op, or None, which is also the answer to unsuitable parameters."""
    if not dispatch.is_for_gpu(x) or x.numel() == 0:
        return None
    parameters = [parameter for layer in layers for pair in layer for parameter in pair]
    if {len(layer) for layer in layers} != {6} or any(p is None for p in parameters):
        return None
    dtype = checks.product_dtype(x)
    keys, values = layers[0][1][0].shape[0], layers[0][3][0].shape[0]
    shapes = checks.with_biases(convolution_shapes(x.shape[1], keys, values)) * len(block_sizes)
    tensors = [*parameters, memory]
    if min(keys, values) == 0 or not checks.all_fit(tensors, [*shapes, x.shape], x):
        return None
    stored, save = checks.residual_dtype(x.dtype, dtype, mask), library.wants_gradients(x, *tensors)

    def describe() -> Variant:
        return Variant.of(
            "attention_stack", x, dtype, [keys, values], depth=len(layers), stored=stored,
            memory=memory is not None, dropout=rate > 0, lengths=lengths is not None,
            mask=mask is not None, gradients=save, **activation.flags,
        )  # fmt: skip

    if (backend := dispatch.select(x, "attention_stack", describe)) == dispatch.COMPOSED:
        return None
    windows = [n for size in block_sizes for n in checked_window(size, False, blocks)]
    numbers = (float(alpha), activation.code, activation.slope, rate)
    options = (tuple(block_sizes), tuple(windows), *numbers, dtype)
    seeds = library.draw_seed(backend, x, rate, len(layers))
    # torch.compile refuses one tensor as two arguments of an autograd function.
    memory = None if memory is None else memory.to(stored).view_as(x)
    mask = None if mask is None else mask.float().contiguous()
    y: Tensor = _Stack.apply(
        backend, options, save, lengths, mask, seeds, x.to(stored), memory, *parameters
    )
    return y if layout.is_channels_last(x) else y.contiguous()


@first_use.trial("attention_stack")
def _trial(backend: str, sample: first_use.Sample) -> Tensor:
    x, memory = sample.input(), sample.input() if sample.has("memory") else None
    sample.amplifies_rounding, activation = True, sample.activation()
    sizes, parameters = [16, 64][: sample.variant.depth], []
    for index, (outs, ins, taps) in enumerate(
        convolution_shapes(*sample.variant.widths) * len(sizes)
    ):
        weight, bias = (
            sample.integers(outs, ins, taps, density=4 / (ins * taps)),
            sample.integers(outs),
        )
        weight[:, 0, -1] = 1
        # The norm and the softmax round, so the convolutions that feed a ReLU get small weights and
        # a bias that fixes the sign of its input. The other weights are as large as that allows.
        part = index % 6
        if part in (0, 3):
            weight /= (4, 2)[part == 3] * weight.abs().sum((1, 2), keepdim=True)
            bias = 4 * bias.clamp(max=0) + 2
        else:
            weight, bias = weight / (4 if part == 5 else 1.5), bias / 4 * (part != 2)
        if part in (1, 2) and activation.name != "relu":
            weight /= 2  # No channel is closed, so the scores would be larger.
        parameters += [sample.parameter(weight), sample.parameter(bias)]
    windows, seeds = [checked_window(n, False, "released") for n in sizes], sample.seeds(len(sizes))
    if (mask := sample.mask()) is not None:
        mask[:, :, ::3] /= 2
    if backend == "reference":
        pairs = list(zip(parameters[::2], parameters[1::2], strict=True))
        for n, (size, window) in enumerate(zip(sizes, windows, strict=True)):
            drop = dropout_of(sample.rate, None if seeds is None else seeds[n])
            options: Any = (size, window, 0.5, drop, sample.lengths, mask, activation)
            x = reference.attention_residual(x, memory, pairs[6 * n : 6 * n + 6], *options)
        return x
    numbers = (0.5, activation.code, activation.slope, sample.rate)
    options = (sizes, [*itertools.chain(*windows)], *numbers, sample.variant.products)
    inputs = (sample.has("gradients"), sample.lengths, mask, seeds, x, memory)
    y: Tensor = _Stack.apply(backend, options, *inputs, *parameters)
    return y


def _fake_forward(
    backend: str, x: Tensor, memory: Tensor | None, parameters: list[Tensor], *rest: Any
) -> list[Tensor]:
    _, mask, _, dilations, *_, dtype, save = rest
    keys, values, depth = (
        parameters[2].shape[0],
        parameters[6].shape[0],
        len(dilations) if save else 1,
    )
    flat = x.new_empty(sum(parameter.numel() for parameter in parameters), dtype=torch.float32)
    saved = empty_attention_stack(x, keys, values, depth, dtype, mask is not None)
    return [layout.empty(x, True), flat, *saved]


def _fake_backward(
    backend: str, grad_y: Tensor, saved: list[Tensor], memory: Tensor | None, *_: Any
) -> list[Tensor]:
    grads = [torch.empty_like(saved[0]), layout.empty(grad_y, True)]
    return grads if memory is None else [*grads, layout.empty(grad_y, True, dtype=torch.float32)]


_OPTIONS = (
    "Tensor? lengths, Tensor? mask, Tensor? seeds, int[] dilations, int[] windows, float alpha,"
    " int activation, float slope, float rate, ScalarType dtype"
)
# Returns the output, channels last, and then what backward needs.
_forward = library.register(
    "attention_stack",
    "forward",
    f"(str backend, Tensor x, Tensor? memory, Tensor[] parameters, {_OPTIONS}, bool save)"
    " -> Tensor[]",
    _fake_forward,
)
# Returns the parameters' flat gradient, the gradient of x, and that of memory if it is given.
_backward = library.register(
    "attention_stack",
    "backward",
    "(str backend, Tensor grad_y, Tensor[] saved, Tensor? memory, int keys, int values,"
    f" {_OPTIONS}) -> Tensor[]",
    _fake_backward,
)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        options: tuple[Any, ...],
        save: bool,
        lengths: Tensor | None,
        mask: Tensor | None,
        seeds: Tensor | None,
        x: Tensor,
        memory: Tensor | None,
        *parameters: Tensor,
    ) -> Any:
        extras = lengths, mask, seeds
        y, *saved = _forward(backend, x, memory, list(parameters), *extras, *options, save)
        ctx.save_for_backward(*saved, memory, *extras, *parameters)
        ctx.backend, ctx.options = backend, options
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        library.refuse_second_derivative("attention layer")
        tensors = ctx.saved_tensors
        saved, (memory, *extras), parameters = list(tensors[:6]), tensors[6:10], tensors[10:]
        widths = parameters[2].shape[0], parameters[6].shape[0]
        grads = _backward(ctx.backend, grad_y, saved, memory, *widths, *extras, *ctx.options)
        memory_grad = None if memory is None else grads[2]
        return *[None] * 6, grads[1], memory_grad, *library.split_gradients(grads[0], parameters)
