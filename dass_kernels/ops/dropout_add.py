from typing import Any

import torch
from torch import Tensor

from dass_kernels import dispatch, layout
from dass_kernels.ops import checks, library
from dass_kernels.reference import dropout_add as reference
from dass_kernels.reference.dropout import torch_dropout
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
    """residual + dropout(x), or + dropout(relu(x)), in one pass that stores no mask."""
    checks.check_input(x)
    lengths = checks.checked_lengths(lengths, x)
    rate = checks.dropout_rate(dropout, training)
    if residual is not None:
        if residual.shape != x.shape or residual.device != x.device:
            raise ValueError(
                f"residual must have shape {tuple(x.shape)} on {x.device}, "
                f"not {tuple(residual.shape)} on {residual.device}"
            )
        dtype = torch.promote_types(x.dtype, residual.dtype)
        x, residual = x.to(dtype), residual.to(dtype)

    backend = dispatch.select(x)
    if backend == "reference":
        y: Tensor = reference.dropout_add(x, residual, relu, torch_dropout(rate), lengths)
        return layout.arrange_like(y, x)
    y = _DropoutAdd.apply(backend, x, residual, lengths, library.draw_seed(x, rate), rate, relu)
    return y


# residual + dropout(x where gate > 0). That serves backward too.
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
        ctx.backend, ctx.rate = backend, rate
        return _forward(backend, x, gate, residual, lengths, seed, rate)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        library.refuse_second_derivative("dropout")
        gate, lengths, seed = ctx.saved_tensors
        grad_x = grad_residual = None
        if ctx.needs_input_grad[1]:
            grad_x = _forward(ctx.backend, grad_y, gate, None, lengths, seed, ctx.rate)
        if ctx.needs_input_grad[2]:
            grad_residual = zero_padding(grad_y, lengths)
        return None, grad_x, grad_residual, None, None, None, None
