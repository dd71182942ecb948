from typing import Any, NamedTuple

import torch
from torch import Tensor

from dass_kernels import dispatch, layout
from dass_kernels.gpu import first_use
from dass_kernels.gpu.variant import Variant
from dass_kernels.ops import checks, library
from dass_kernels.reference import conv_block
from dass_kernels.reference import dropout_add as reference
from dass_kernels.reference.activation import Activation
from dass_kernels.reference.conv_block import Norm
from dass_kernels.reference.dropout import dropout_of
from dass_kernels.reference.padding import zero_padding


def dropout_add(
    x: Tensor,
    residual: Tensor | None = None,
    *,
    dropout: float = 0.0,
    training: bool = False,
    relu: bool = False,
    lengths: Tensor | None = None,
) -> Tensor:
    """residual + dropout(x), in one pass that stores no dropout mask.

    Args:
        x: (batch, channels, frames).
        residual: A tensor with the shape of `x`, or None to add nothing.
        dropout: The dropout probability.
        training: Whether dropout applies.
        relu: Whether to apply a ReLU to `x` first.
        lengths: (batch,) integers, each video's number of frames. Padding comes out zero.

    Returns:
        (batch, channels, frames), in the memory layout of `x`.
    """
    checks.check_input(x)
    lengths = checks.checked_lengths(lengths, x)
    rate = checks.dropout_rate(dropout, training)
    check_residual(residual, x.shape, x)
    if residual is not None:
        dtype = torch.promote_types(x.dtype, residual.dtype)
        x, residual = x.to(dtype), residual.to(dtype)

    def describe() -> Variant:
        return Variant.of(
            "dropout_add",
            x,
            residual=residual is not None,
            relu=relu,
            dropout=rate > 0,
            lengths=lengths is not None,
            gradients=library.wants_gradients(x, residual),
        )

    backend = dispatch.select(x, "dropout_add", describe)
    return _run(backend, x, residual, lengths, library.draw_seed(backend, x, rate), rate, relu)


def check_residual(residual: Tensor | None, shape: tuple[int, ...], x: Tensor) -> None:
    if residual is not None and (residual.shape != shape or residual.device != x.device):
        raise ValueError(
            f"residual must have shape {tuple(shape)} on {x.device}, "
            f"not {tuple(residual.shape)} on {residual.device}"
        )


class Tail(NamedTuple):
    norm: Norm | None
    activation: Activation | None
    rate: float
    channel_dropout: bool
    post: Norm | Activation | None


def run_tail(
    x: Tensor,
    tail: Tail,
    residual: Tensor | None,
    lengths: Tensor | None,
    mask: Tensor | None,
    channels_last: bool,
) -> Tensor:
    drop = (conv_block.channel_dropout_of if tail.channel_dropout else dropout_of)(tail.rate)
    y = conv_block.tail(x, tail.norm, tail.activation, drop, residual, tail.post, lengths, mask)
    return layout.arrange(y, channels_last)


def _run(
    backend: str,
    x: Tensor,
    residual: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
    rate: float,
    relu: bool,
) -> Tensor:
    if backend == "reference":
        y: Tensor = reference.dropout_add(x, residual, relu, dropout_of(rate, seed), lengths)
        return layout.arrange_like(y, x)
    y = _DropoutAdd.apply(backend, x, residual, lengths, seed, rate, relu)
    return y


@first_use.trial("dropout_add")
def _trial(backend: str, sample: first_use.Sample) -> Tensor:
    x, residual = sample.input(), sample.input() if sample.has("residual") else None
    options = (sample.lengths, sample.seeds(), sample.rate, sample.has("relu"))
    return _run(backend, x, residual, *options)


# Computes residual + dropout(x where gate > 0). Backward is the same op on the gradient.
_forward = library.register(
    "dropout_add",
    "forward",
    "(str backend, Tensor x, Tensor? gate, Tensor? residual, Tensor? lengths, Tensor? seed,"
    " float rate) -> Tensor",
    lambda backend, x, *_: layout.empty_like(x),
)


class _DropoutAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        x: Tensor,
        residual: Tensor | None,
        lengths: Tensor | None,
        seed: Tensor | None,
        rate: float,
        relu: bool,
    ) -> Any:
        gate = x if relu else None
        ctx.save_for_backward(gate, lengths, seed)
        ctx.backend, ctx.rate, ctx.channels_last = backend, rate, layout.is_channels_last(x)
        return _forward(backend, x, gate, residual, lengths, seed, rate)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        library.refuse_second_derivative("dropout")
        gate, lengths, seed = ctx.saved_tensors
        grad_x = grad_residual = None
        if ctx.needs_input_grad[1]:
            if ctx.backend == "triton":
                # Triton compiles a kernel per layout, and only the output's has been checked.
                grad_y = layout.arrange(grad_y, ctx.channels_last)
            grad_x = _forward(ctx.backend, grad_y, gate, None, lengths, seed, ctx.rate)
        if ctx.needs_input_grad[2]:
            grad_residual = zero_padding(grad_y, lengths)
        return None, grad_x, grad_residual, None, None, None, None
