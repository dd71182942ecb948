from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dass_kernels import dispatch, flat_parameters, layout
from dass_kernels.gpu import first_use
from dass_kernels.gpu.arguments import plane_size
from dass_kernels.gpu.variant import Variant
from dass_kernels.ops import checks, library
from dass_kernels.ops.stage import Layers, try_stage
from dass_kernels.reference import dilated_stack as reference
from dass_kernels.reference.activation import NAMES, RELU, Activation, checked_activation
from dass_kernels.reference.dilated_stack import Layer
from dass_kernels.reference.dropout import dropout_of


def dilated_residual(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    dilation: int,
    *,
    dropout: float = 0.0,
    training: bool = False,
    causal: bool = False,
    ahead: bool = False,
    activation: str | Activation = "relu",
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """MS-TCN's layer, x + dropout(conv1x1(relu(dilated_conv(x, w1, b1)), w2, b2)), in one pass.

    Args:
        x: (batch, C, frames).
        w1: (C, C, kernel_size), the dilated convolution. A centred one needs an odd size.
        b1: (C,) or None.
        w2: (C, C, 1), the 1×1 convolution.
        b2: (C,) or None.
        dilation: The distance between taps, in frames.
        dropout: The dropout probability.
        training: Whether dropout applies.
        causal: Whether a frame reads only itself and earlier frames.
        ahead: Whether a frame reads only itself and later frames.
        activation: What stands in ReLU's place: a name or an `Activation`.
        lengths: (batch,) integers, each video's number of frames. Padding comes out zero.
        mask: (batch, rows, frames). Its first row multiplies the result.

    Returns:
        (batch, C, frames), in the memory layout of `x`.
    """
    return dilated_stack(
        x,
        [(w1, b1, w2, b2)],
        [dilation],
        dropout=dropout,
        training=training,
        causal=causal,
        ahead=ahead,
        activation=activation,
        lengths=lengths,
        mask=mask,
    )


def dilated_stack(
    x: Tensor,
    layers: Sequence[Layer],
    dilations: Sequence[int],
    *,
    dropout: float = 0.0,
    training: bool = False,
    causal: bool = False,
    ahead: bool = False,
    activation: str | Activation = "relu",
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Several `dilated_residual` layers in turn, as one op and one autograd node.

    Args:
        x: (batch, C, frames).
        layers: Each layer's (w1, b1, w2, b2), of shapes (C, C, kernel_size), (C,), (C, C, 1) and
            (C,). All layers have one kernel size. A bias may be None.
        dilations: Each layer's dilation.
        dropout: The dropout probability.
        training: Whether dropout applies.
        causal: Whether a frame reads only itself and earlier frames.
        ahead: Whether a frame reads only itself and later frames.
        activation: What stands in ReLU's place: a name or an `Activation`.
        lengths: (batch,) integers, each video's number of frames. Padding comes out zero.
        mask: (batch, rows, frames). As in MS-TCN, its first row multiplies each layer's result, but
            not `x`.

    Returns:
        (batch, C, frames), in the memory layout of `x`.
    """
    checks.check_input(x)
    lengths, mask = checks.checked_lengths(lengths, x), checks.checked_mask(mask, x)
    rate = checks.dropout_rate(dropout, training)
    _check_layers(x, layers, dilations, checks.is_one_sided(causal, ahead))
    parameters = [parameter for layer in layers for parameter in layer]
    activation = checked_activation(activation)
    return _dispatch(x, parameters, dilations, rate, causal, ahead, activation, lengths, mask)


def flat_stack(
    x: Tensor,
    flat: Tensor,
    kernel_size: int,
    dilations: Sequence[int],
    rate: float,
    causal: bool,
    lengths: Tensor | None,
    mask: Tensor | None,
    activation: Activation = RELU,
) -> Tensor:
    """`dilated_stack` on one flat tensor of parameters; see `dass_kernels.flat_parameters`."""
    checks.check_input(x)
    lengths, mask = checks.checked_lengths(lengths, x), checks.checked_mask(mask, x)
    size = sum(flat_parameters.sizes(x.shape[1], kernel_size, len(dilations)))
    checks.check_parameters(["the flat parameters"], [flat], [(size,)], x)
    for dilation in dilations:
        checks.check_taps(kernel_size, dilation, causal)
    rate = checks.dropout_rate(rate, True)
    return _dispatch(x, [flat], dilations, rate, causal, False, activation, lengths, mask)


def _dispatch(
    x: Tensor,
    parameters: list[Any],
    dilations: Sequence[int],
    rate: float,
    causal: bool,
    ahead: bool,
    activation: Activation,
    lengths: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    kernel_size = flat_parameters.kernel_size_of(parameters, x.shape[1], len(dilations))
    layers = Layers(parameters, dilations, kernel_size, causal, False, rate)
    is_plain = activation.name == "relu" and not ahead
    if is_plain and (y := try_stage(x, layers, lengths, mask)) is not None:
        return y
    save, dtype = library.wants_gradients(x, *parameters), checks.product_dtype(x)
    stored = checks.residual_dtype(x.dtype, dtype, mask)

    def describe() -> Variant:
        return Variant.of(
            "dilated_stack",
            x,
            dtype,
            stored=stored,
            taps=kernel_size,
            depth=len(dilations),
            dropout=rate > 0,
            lengths=lengths is not None,
            mask=mask is not None,
            gradients=save,
            **activation.flags,
        )

    backend = dispatch.select(x, "dilated_stack", describe)
    options = (tuple(dilations), causal, ahead, activation.code, activation.slope, rate, dtype)
    seed = library.draw_seed(backend, x, rate)
    x = x if backend == "reference" else x.to(stored)
    return _run(backend, options, save, lengths, mask, seed, x, parameters)


def _run(
    backend: str,
    options: tuple[tuple[int, ...], bool, bool, int, float, float, torch.dtype],
    save: bool,
    lengths: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    x: Tensor,
    parameters: list[Any],
) -> Tensor:
    if backend == "reference":
        dilations, causal, ahead, code, slope, rate, _ = options
        separate = flat_parameters.unflatten(parameters, x.shape[1], len(dilations))
        layers: Any = [separate[first : first + 4] for first in range(0, len(separate), 4)]
        drop, activation = dropout_of(rate, seed), Activation(NAMES[code], slope)
        y: Tensor = reference.dilated_stack(
            x, layers, dilations, causal, drop, lengths, mask, ahead, activation
        )
        return layout.arrange_like(y, x)
    mask = None if mask is None else mask.float().contiguous()
    y = _Stack.apply(backend, options, save, lengths, mask, seed, x, *parameters)
    return y


@first_use.trial("dilated_stack")
def _trial(backend: str, sample: first_use.Sample) -> Tensor:
    x, taps = sample.input(), sample.variant.taps
    width, sizes = x.shape[1], (taps, 1) * len(sample.dilations)
    parameters = [part for size in sizes for part in sample.convolution(width, width, size)]
    activation = sample.activation()
    if activation.name not in ("relu", "leaky_relu"):
        # A curve's results are rounded. Small 1×1 weights keep the layers from amplifying that.
        for weight in parameters[2::4]:
            weight.detach().div_(8)
    form = (tuple(sample.dilations), taps % 2 == 0, False, activation.code, activation.slope)
    options = (*form, sample.rate, sample.variant.products)
    rest = (sample.has("gradients"), sample.lengths, sample.mask(), sample.seeds())
    return _run(backend, options, *rest, x, parameters)


def _check_layers(
    x: Tensor, layers: Sequence[Layer], dilations: Sequence[int], one_sided: bool
) -> None:
    if len(layers) == 0 or len(layers) != len(dilations):
        raise ValueError(
            f"a stack needs one or more layers and a dilation for each, not {len(layers)} layers "
            f"and {len(dilations)} dilations"
        )
    channels, kernel_size = x.shape[1], layers[0][0].shape[-1]
    shapes = (channels, channels, kernel_size), (channels,), (channels, channels, 1), (channels,)
    for (w1, b1, w2, b2), dilation in zip(layers, dilations, strict=True):
        if w1 is None or w2 is None:
            raise TypeError("w1 and w2 must be tensors; only the biases may be None")
        checks.check_parameters(("w1", "b1", "w2", "b2"), (w1, b1, w2, b2), shapes, x)
        checks.check_taps(kernel_size, dilation, one_sided)


def _fake_forward(
    backend: str, x: Tensor, parameters: list[Tensor], *rest: Any
) -> tuple[Tensor, Tensor]:
    videos, channels, frames = x.shape
    depth = len(rest[3]) if rest[-1] else 0
    if backend != "cpu":
        return layout.empty_like(x), x.new_empty((2 * depth, plane_size(x)))
    saved = x.new_empty((depth, 2, videos, frames, channels), dtype=torch.float32)
    return layout.empty_like(x), saved


def _fake_backward(
    backend: str, grad_y: Tensor, saved: Tensor, parameters: list[Tensor], *rest: Any
) -> tuple[Tensor, Tensor]:
    channels, depth = grad_y.shape[1], len(rest[3])
    size = sum(
        flat_parameters.sizes(
            channels, flat_parameters.kernel_size_of(parameters, channels, depth), depth
        )
    )
    return layout.empty(grad_y, channels_last=rest[-1]), grad_y.new_empty(size, dtype=torch.float32)


_OPTIONS = (
    "Tensor?[] parameters, Tensor? lengths, Tensor? mask, Tensor? seed, int[] dilations,"
    " bool causal, bool ahead, int activation, float slope, float rate, ScalarType dtype"
)
# Returns the output, and each layer's input and hidden values, channels last. Those are ReLU's
# results, or any other activation's inputs.
_forward = library.register(
    "dilated_stack",
    "forward",
    f"(str backend, Tensor x, {_OPTIONS}, bool save) -> (Tensor, Tensor)",
    _fake_forward,
)
# Returns the input's gradient, and the parameters' flat float32 gradient.
_backward = library.register(
    "dilated_stack",
    "backward",
    f"(str backend, Tensor grad_y, Tensor saved, {_OPTIONS}, bool channels_last)"
    " -> (Tensor, Tensor)",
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
        seed: Tensor | None,
        x: Tensor,
        *parameters: Tensor | None,
    ) -> Any:
        y, saved = _forward(backend, x, list(parameters), lengths, mask, seed, *options, save)
        ctx.save_for_backward(saved, lengths, mask, seed, *parameters)
        ctx.backend, ctx.options = backend, (*options, layout.is_channels_last(x))
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        library.refuse_second_derivative("residual layer")
        saved, lengths, mask, seed, *parameters = ctx.saved_tensors
        grad_x, flat = _backward(
            ctx.backend, grad_y, saved, parameters, lengths, mask, seed, *ctx.options
        )
        return *[None] * 6, grad_x, *library.split_gradients(flat, parameters)
