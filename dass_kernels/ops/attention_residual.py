"""ASFormer's layer.

It is one op on the `cpu` backend in float32, and on the `triton` backend up to 64 channels.
Elsewhere `composed` builds it from the other ops.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dass_kernels import dispatch, layout
from dass_kernels.cpu.attention_residual import saved_size
from dass_kernels.ops import checks, library
from dass_kernels.ops.attention_stack import try_attention_stack
from dass_kernels.ops.dilated_conv1d import dilated_conv1d, projection
from dass_kernels.ops.dropout_add import dropout_add
from dass_kernels.ops.window_attention import Blocks, checked_window, window_attention
from dass_kernels.reference.activation import RELU, Activation, activate, checked_activation
from dass_kernels.reference.attention_residual import Convolution, convolution_shapes
from dass_kernels.reference.instance_norm import instance_norm
from dass_kernels.reference.padding import zero_padding
from dass_kernels.reference.window_attention import key_biases

_NAMES = ("dilated", "query", "key", "value", "out", "pointwise")
_TENSOR_NAMES = (*(f"{name}'s {part}" for name in _NAMES for part in ("weight", "bias")), "memory")


def attention_residual(
    x: Tensor,
    convolutions: Sequence[Convolution],
    block: int,
    *,
    memory: Tensor | None = None,
    alpha: float = 1.0,
    blocks: Blocks = "released",
    activation: str | Activation = "relu",
    dropout: float = 0.0,
    training: bool = False,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """One encoder or decoder layer of ASFormer.

        g = relu(dilated(x))        n = instance_norm(g)
        a = window_attention(query(n), key(n), value(memory or n), block, blocks=blocks, mask=m)
        y = (x + dropout(pointwise(g + alpha · out(relu(a)) · m))) · m

    Args:
        x: (batch, C, frames).
        convolutions: Six (weight, bias) pairs, none without its bias. With K channels of keys and V
            of values, the weights are dilated (C, C, 3), query (K, C, 1), key (K, C, 1), value
            (V, C, 1), out (C, V, 1) and pointwise (C, C, 1).
        block: Both the dilation and the attention's block size. It must be 1 or even.
        memory: The source of the values in a decoder layer, with the shape of `x`.
        alpha: The weight of the attention's result.
        blocks: ASFormer's "released" or "corrected" window mask.
        activation: What stands in the place of both ReLUs: a name or an `Activation`.
        dropout: The dropout probability.
        training: Whether dropout applies.
        lengths: (batch,) integers, each video's number of frames. Padding comes out zero.
        mask: (batch, rows, frames). Its first row is m, which may have holes and fractions. Unlike
            padding, masked frames still count in the convolution and the norm.

    Returns:
        (batch, C, frames), in the memory layout of `x`.
    """
    return attention_layers(
        x, [convolutions], [block], memory=memory, alpha=alpha, blocks=blocks, dropout=dropout,
        activation=activation, training=training, lengths=lengths, mask=mask,
    )  # fmt: skip


def attention_layers(
    x: Tensor,
    layers: Sequence[Sequence[Convolution]],
    block_sizes: Sequence[int],
    *,
    memory: Tensor | None = None,
    alpha: float = 1.0,
    blocks: Blocks = "released",
    activation: str | Activation = "relu",
    dropout: float = 0.0,
    training: bool = False,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Applies `attention_residual` once per layer and block size, as one op where that can run."""
    checks.check_input(x)
    if len(layers) != len(block_sizes):
        raise ValueError(f"{len(layers)} layers need as many block sizes, not {len(block_sizes)}")
    lengths, mask = checks.checked_lengths(lengths, x), checks.checked_mask(mask, x)
    rate = checks.dropout_rate(dropout, training)
    options = (memory, alpha, blocks, rate, lengths, mask, checked_activation(activation))
    if len(layers) > 1 and (y := try_attention_stack(x, layers, block_sizes, *options)) is not None:
        return y
    dtype = checks.product_dtype(x)
    for convolutions, block in zip(layers, block_sizes, strict=True):
        # A mask may have promoted the last result beyond the weights' dtype.
        x = x if checks.product_dtype(x) == dtype else x.to(dtype)
        x = _one_layer(x, convolutions, block, *options)
    return x


def _one_layer(
    x: Tensor,
    convolutions: Sequence[Convolution],
    block: int,
    memory: Tensor | None,
    alpha: float,
    blocks: Blocks,
    rate: float,
    lengths: Tensor | None,
    mask: Tensor | None,
    activation: Activation,
) -> Tensor:
    _check(x, memory, convolutions)
    checks.check_taps(3, block, causal=False)
    window = checked_window(block, False, blocks)
    stack = ([convolutions], [block], memory, alpha, blocks, rate, lengths, mask, activation)
    if (y := try_attention_stack(x, *stack)) is not None:
        return y
    if not is_one_op(x):
        y = composed(
            x,
            memory,
            convolutions,
            block,
            blocks,
            alpha,
            rate,
            lengths,
            mask=mask,
            activation=activation,
        )
        return layout.arrange_like(y, x)
    mask = None if mask is None else mask.float().contiguous()
    result = _Layer.apply(
        (block, tuple(window), float(alpha), rate, activation.code, activation.slope),
        lengths,
        mask,
        None if mask is None else key_biases(mask, mask.dtype),
        library.draw_seed("cpu", x, rate),
        layout.arrange(x, channels_last=True),
        # torch.compile refuses one tensor as two arguments of an autograd function.
        None if memory is None else layout.arrange(memory, channels_last=True).view_as(x),
        *(parameter for convolution in convolutions for parameter in convolution),
    )
    return layout.arrange_like(result, x)


def is_one_op(x: Tensor) -> bool:
    """Whether the `cpu` backend runs the layer on `x` as one op."""
    return x.dtype == checks.product_dtype(x) == torch.float32 and dispatch.select(x) == "cpu"


def composed(
    x: Tensor,
    memory: Tensor | None,
    convolutions: Sequence[Convolution],
    block: int,
    blocks: Blocks,
    alpha: float,
    rate: float,
    lengths: Tensor | None,
    norm: Callable[[Tensor, Tensor | None], Tensor] = instance_norm,
    mask: Tensor | None = None,
    activation: Activation = RELU,
) -> Tensor:
    """The layer, built from the other ops. The arguments must already be checked."""
    dilated, query, key, value, (out_weight, out_bias), pointwise = convolutions
    gated = dilated_conv1d(x, *dilated, block, lengths=lengths)
    is_relu = activation.name == "relu"
    gated = gated.relu_() if is_relu else zero_padding(activate(gated, activation), lengths)
    if memory is None:
        q, k, v = _project(norm(gated, lengths), [query, key, value], lengths)
    else:
        q, k = _project(norm(gated, lengths), [query, key], lengths)
        v = projection(memory, *value, lengths=lengths)
    mask = None if mask is None else zero_padding(mask, lengths)
    attended = window_attention(q, k, v, block, blocks=blocks, lengths=lengths, mask=mask)
    attended = activate(attended, activation)
    mixed = projection(attended, alpha * out_weight, alpha * out_bias, lengths=lengths)
    if mask is not None:
        mixed = mixed * mask.to(mixed.dtype)
    branch = projection(mixed.add_(gated), *pointwise, lengths=lengths)
    y = dropout_add(branch, x, dropout=rate, training=True, lengths=lengths)
    return y if mask is None else y * mask


def _project(x: Tensor, parts: list[Convolution], lengths: Tensor | None) -> Sequence[Tensor]:
    """Applies several 1×1 convolutions in one pass over `x`."""
    weights, biases = [weight for weight, _ in parts], [bias for _, bias in parts]
    projected = projection(x, torch.cat(weights), torch.cat(biases), lengths=lengths)
    return projected.split_with_sizes([weight.shape[0] for weight in weights], 1)


def _check(x: Tensor, memory: Tensor | None, convolutions: Sequence[Convolution]) -> None:
    if len(convolutions) != len(_NAMES) or any(p is None for pair in convolutions for p in pair):
        raise ValueError(
            f"convolutions must be a weight and a bias for each of {', '.join(_NAMES)}"
        )
    width, keys, values = x.shape[1], convolutions[1][0].shape[0], convolutions[3][0].shape[0]
    if keys == 0 or values == 0:
        raise ValueError("the keys and the values each need at least one channel")
    tensors = [part for weight, bias in convolutions for part in (weight, bias)]
    shapes = checks.with_biases(convolution_shapes(width, keys, values))
    checks.check_parameters(_TENSOR_NAMES, [*tensors, memory], [*shapes, x.shape], x)


def _fake_forward(
    backend: str, x: Tensor, memory: Tensor | None, parameters: list[Tensor], *rest: Any
) -> tuple[Tensor, Tensor]:
    return layout.empty(x, channels_last=True), x.new_empty(saved_size(x, parameters, rest[-2]))


def _fake_backward(
    backend: str,
    grad_y: Tensor,
    saved: Tensor,
    x: Tensor,
    memory: Tensor | None,
    parameters: list[Tensor],
    *_: Any,
) -> list[Tensor]:
    flat = x.new_empty(sum(parameter.numel() for parameter in parameters))
    return [flat, *(layout.empty(x, True) for _ in range(1 if memory is None else 2))]


# x and memory are dense and channels last.
_INPUTS = (
    "Tensor x, Tensor? memory, Tensor[] parameters, Tensor? lengths, Tensor? mask,"
    " Tensor? key_biases, Tensor? seed, int dilation, int[] window, float alpha, float rate,"
    " int activation, float slope"
)
_forward = library.register(
    "attention_residual", "forward", f"(str backend, {_INPUTS}) -> (Tensor, Tensor)", _fake_forward
)
# Returns the parameters' flat gradient, the gradient of x, and that of memory if it is given.
_backward = library.register(
    "attention_residual",
    "backward",
    f"(str backend, Tensor grad_y, Tensor saved, {_INPUTS}) -> Tensor[]",
    _fake_backward,
)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        options: tuple[Any, ...],
        lengths: Tensor | None,
        mask: Tensor | None,
        biases: Tensor | None,
        seed: Tensor | None,
        x: Tensor,
        memory: Tensor | None,
        *parameters: Tensor,
    ) -> Any:
        extras = lengths, mask, biases, seed
        y, saved = _forward("cpu", x, memory, list(parameters), *extras, *options)
        ctx.save_for_backward(saved, *extras, x, memory, *parameters)
        ctx.options = options
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        library.refuse_second_derivative("attention layer")
        saved, lengths, mask, biases, seed, x, memory, *parameters = ctx.saved_tensors
        extras = lengths, mask, biases, seed
        grads = _backward("cpu", grad_y, saved, x, memory, parameters, *extras, *ctx.options)
        pieces = library.split_gradients(grads[0], parameters)
        return *[None] * 5, grads[1], None if memory is None else grads[2], *pieces
