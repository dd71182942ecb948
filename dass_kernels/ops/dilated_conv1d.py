from typing import Any

import torch
from torch import Tensor

from dass_kernels import dispatch, layout
from dass_kernels.arguments import Taps
from dass_kernels.gpu import first_use
from dass_kernels.gpu.variant import Variant
from dass_kernels.ops import checks, library
from dass_kernels.reference import dilated_conv1d as reference
from dass_kernels.reference.dropout import dropout_of


def dilated_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int,
    *,
    causal: bool = False,
    lengths: Tensor | None = None,
) -> Tensor:
    """A dilated convolution over frames, zero-padded to keep their number.

    Args:
        x: (batch, in_channels, frames).
        weight: (out_channels, in_channels, kernel_size). The size must be odd unless `causal`.
        bias: (out_channels,) or None.
        dilation: The distance between taps, in frames.
        causal: Whether a frame reads only itself and earlier frames.
        lengths: (batch,) integers, each video's number of frames. Padding comes out zero.

    Returns:
        (batch, out_channels, frames), in the memory layout of `x`.
    """
    return _convolve(x, weight, bias, dilation, causal, 0.0, lengths, None)


def projection(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    dropout: float = 0.0,
    training: bool = False,
    lengths: Tensor | None = None,
    channels_last: bool | None = None,
) -> Tensor:
    """A 1×1 convolution of dropout(x), which stores neither the dropped input nor its mask.

    Args:
        x: (batch, in_channels, frames).
        weight: (out_channels, in_channels, 1).
        bias: (out_channels,) or None.
        dropout: The probability of dropping an element of `x`.
        training: Whether dropout applies.
        lengths: (batch,) integers, each video's number of frames. Padding comes out zero.
        channels_last: The result's memory layout. None keeps that of `x`.

    Returns:
        (batch, out_channels, frames).
    """
    if weight.dim() != 3 or weight.shape[2] != 1:
        raise ValueError(f"weight must be (out, in, 1), not {tuple(weight.shape)}")
    rate = checks.dropout_rate(dropout, training)
    return _convolve(x, weight, bias, 1, False, rate, lengths, channels_last)


def inner_layout(x: Tensor) -> bool | None:
    """`channels_last` for a stage's first projection. The fused ops are fastest channels last."""
    return None if dispatch.select(x) == "reference" else True


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int,
    causal: bool,
    rate: float,
    lengths: Tensor | None,
    channels_last: bool | None,
) -> Tensor:
    checks.check_input(x)
    lengths = checks.checked_lengths(lengths, x)
    check_weights(x, weight, bias)
    out_channels, _, kernel_size = weight.shape
    checks.check_taps(kernel_size, dilation, causal)

    last = layout.is_channels_last(x) if channels_last is None else channels_last
    trains = library.wants_gradients(weight, bias)
    backend = backend_for(
        x, out_channels, kernel_size, last, bias is not None, trains, rate, lengths
    )
    seed = library.draw_seed(backend, x, rate)
    options = (dilation, 0, causal, rate, checks.product_dtype(x))
    return run(backend, x, weight, bias, lengths, seed, options, last)


def check_weights(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if weight.dim() != 3 or weight.shape[0] == 0:
        raise ValueError(f"weight must be (out, in, kernel), not {tuple(weight.shape)}")
    out_channels, _, kernel_size = weight.shape
    shapes = (out_channels, x.shape[1], kernel_size), (out_channels,)
    checks.check_parameters(("weight", "bias"), (weight, bias), shapes, x)


def backend_for(
    x: Tensor,
    out_channels: int,
    kernel_size: int,
    channels_last: bool,
    biased: bool,
    trains: bool,
    rate: float,
    lengths: Tensor | None,
) -> str:
    """The backend for a convolution. `trains` says whether its parameters need gradients."""

    def describe() -> Variant:
        input_gradient = library.wants_gradients(x)
        return Variant.of(
            "dilated_conv1d",
            x,
            checks.product_dtype(x),
            [out_channels],
            [channels_last],
            kernel_size,
            bias=biased,
            dropout=rate > 0,
            lengths=lengths is not None,
            gradients=trains or input_gradient,
            input_gradient=input_gradient,
        )

    return dispatch.select(x, "dilated_conv1d", describe)


def run(
    backend: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
    options: tuple[int, int, bool, float, torch.dtype],
    channels_last: bool,
    left: int | None = None,
) -> Tensor:
    """Runs a convolution whose arguments are already checked.

    `options` is (dilation, spread, causal, dropout rate, dtype of the products). `Taps` defines the
    spread. `left` is how far back the first tap reads, in place of `causal`. The reference supports
    neither.
    """
    dilation, spread, causal, rate, dtype = options
    if backend == "reference":
        drop = dropout_of(rate, seed)
        y: Tensor = reference.dilated_conv1d(x, weight, bias, dilation, causal, drop, lengths)
        return layout.arrange(y, channels_last)
    first = Taps.of(weight.shape[2], dilation, causal).first if left is None else -left
    placed = (first, dilation, spread, rate, dtype)
    y = _Conv.apply(backend, x, weight, bias, lengths, seed, placed, channels_last)
    return y


@first_use.trial("dilated_conv1d")
def _trial(backend: str, sample: first_use.Sample) -> Tensor:
    variant = sample.variant
    x, (ins, outs) = sample.input(grad=sample.has("input_gradient")), variant.widths
    weight = sample.parameter(sample.integers(outs, ins, variant.taps))
    bias = sample.parameter(sample.integers(outs)) if sample.has("bias") else None
    options = (5, 0, variant.taps % 2 == 0, sample.rate, variant.products)
    last = variant.layouts[1] == "last"
    rest = (weight, bias, sample.lengths, sample.seeds(), options, last)
    y = run(backend, x, *rest)
    if variant.taps > 1 or variant.layouts[0] == "last":
        return y
    # A channels-first 1×1 has a second kernel, for lengths that are not a multiple of four.
    values = sample.integers(sample.videos, ins, sample.frames + 1)
    odd = sample.input(grad=sample.has("input_gradient"), values=values)
    return torch.cat([y, run(backend, odd, *rest)], 2)


def _fake_forward(backend: str, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return layout.empty(x, rest[-1], weight.shape[0], dtype=rest[-2])


def _fake_backward(
    backend: str, grad_y: Tensor, x: Tensor, weight: Tensor, *rest: Any
) -> list[Tensor]:
    for_input, for_parameters = rest[-2:]
    grads = [layout.empty_like(x)] if for_input else []
    if for_parameters:
        grads.append(x.new_empty(weight.numel() + weight.shape[0], dtype=torch.float32))
    return grads


_OPTIONS = (
    "Tensor? lengths, Tensor? seed, SymInt first, int dilation, int spread, float rate,"
    " ScalarType dtype"
)
_forward = library.register(
    "dilated_conv1d",
    "forward",
    f"(str backend, Tensor x, Tensor weight, Tensor? bias, {_OPTIONS}, bool channels_last)"
    " -> Tensor",
    _fake_forward,
)
# Returns the input's gradient if `for_input`, then the parameters' flat float32 gradient if
# `for_parameters`.
_backward = library.register(
    "dilated_conv1d",
    "backward",
    f"(str backend, Tensor grad_y, Tensor x, Tensor weight, {_OPTIONS}, bool for_input,"
    " bool for_parameters) -> Tensor[]",
    _fake_backward,
)


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        lengths: Tensor | None,
        seed: Tensor | None,
        options: tuple[Any, ...],
        channels_last: bool,
    ) -> Any:
        ctx.save_for_backward(x, weight, lengths, seed)
        ctx.backend, ctx.options, ctx.channels_last = backend, options, channels_last
        return _forward(backend, x, weight, bias, lengths, seed, *options, channels_last)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        library.refuse_second_derivative("convolution")
        for_input, for_weight, for_bias = ctx.needs_input_grad[1:4]
        x, weight, lengths, seed = ctx.saved_tensors
        if ctx.backend == "triton":
            # Triton compiles a kernel per layout, and only the output's layout has been checked.
            grad_y = layout.arrange(grad_y, ctx.channels_last)
        wanted = (for_input, for_weight or for_bias)
        grads = _backward(ctx.backend, grad_y, x, weight, lengths, seed, *ctx.options, *wanted)
        grad_weight = grads[-1][: weight.numel()].view_as(weight) if for_weight else None
        grad_bias = grads[-1][weight.numel() :] if for_bias else None
        return None, grads[0] if for_input else None, grad_weight, grad_bias, *[None] * 4
