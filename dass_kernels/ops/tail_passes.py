"""The registered passes of a layer's tail, and their autograd function.

A pass has at most one norm, at its start, so a norm after the sum takes a second pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.arguments import TailPass
from dass_kernels.ops import library
from dass_kernels.reference import conv_block as reference
from dass_kernels.reference.activation import Activation
from dass_kernels.reference.conv_block import GATES, NORMS, Norm


class Tail(NamedTuple):
    """post(residual + dropout(activation(norm(x)))), already checked."""

    norm: Norm | None
    activation: Activation | None
    rate: float
    channel_dropout: bool
    post: Norm | Activation | None

    @property
    def is_plain(self) -> bool:
        simple = self.norm is None and self.post is None and not self.channel_dropout
        return simple and (self.activation is None or self.activation.name == "relu")

    @property
    def post_norm(self) -> Norm | None:
        return self.post if isinstance(self.post, Norm) else None

    @property
    def parameters(self) -> tuple[Tensor | None, ...]:
        """Each norm's weight and bias."""
        first, second = self.norm, self.post_norm
        return (
            *((None, None) if first is None else (first.weight, first.bias)),
            *((None, None) if second is None else (second.weight, second.bias)),
        )


def run_fused(
    backend: str,
    x: Tensor,
    tail: Tail,
    residual: Tensor | None,
    lengths: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    dtype: torch.dtype,
    channels_last: bool,
) -> Tensor:
    steps = [tail]
    if isinstance(tail.post, Norm):
        last = Tail(tail.post, None, 0.0, False, None)
        if tail.norm is None and tail.activation is None and tail.rate == 0 and residual is None:
            tail, steps = last, [last]
        else:
            steps = [tail, last]
    parameters = () if tail.norm is None and len(steps) == 1 else tail.parameters
    plan = (backend, [_Pass.of(step) for step in steps], lengths, mask, seed, dtype, channels_last)
    y: Tensor = _Tail.apply(plan, x, residual, *parameters)
    return y


class _Pass(NamedTuple):
    """The options of one pass of the kernels, and its norm's running statistics."""

    options: TailPass
    mean: Tensor | None
    variance: Tensor | None
    momentum: float

    @staticmethod
    def of(tail: Tail) -> "_Pass":
        norm, activation, rate, channel_dropout, post = tail
        gated = activation is not None and activation.name in GATES
        if activation is not None and gated:
            activation = GATES[activation.name]
        rest = (*_code_of(activation), gated, rate, channel_dropout, *_code_of(post))
        if norm is None:
            return _Pass(TailPass(-1, False, 0.0, *rest), None, None, 0.0)
        options = TailPass(NORMS.index(norm.kind), norm.measures, float(norm.eps), *rest)
        return _Pass(options, norm.running_mean, norm.running_var, norm.momentum)

    def fixed_moments(self) -> Tensor | None:
        if self.mean is None or self.variance is None or self.options.measures:
            return None
        return torch.stack([self.mean, self.variance]).float()[:, None]

    def update(self, moments: Tensor, lengths: Tensor | None) -> None:
        if self.mean is None or self.variance is None:
            return
        groups = moments.shape[1]
        if (
            lengths is None
            and groups == 1
            and self.mean.dtype == self.variance.dtype == moments.dtype
        ):
            mean, _, variance = moments.view(3, -1).unbind()
            reference.unversioned(self.mean).lerp_(mean, self.momentum)
            reference.unversioned(self.variance).lerp_(variance, self.momentum)
            return
        counted = moments.new_ones(groups) if lengths is None else lengths > 0
        counted = counted.any(0, keepdim=True) if groups == 1 else counted
        reference.update(self.mean, moments[0], counted[:, None], self.momentum)
        reference.update(self.variance, moments[2], counted[:, None], self.momentum)


def _code_of(part: Norm | Activation | None) -> tuple[int, float]:
    return (part.code, part.slope) if isinstance(part, Activation) else (-1, 0.0)


def _fake_forward(backend: str, x: Tensor, *rest: Any) -> list[Tensor]:
    moments, (dtype, channels_last), tail = rest[3], rest[7:9], TailPass(*rest[9:])
    y = layout.empty(x, channels_last, x.shape[1] // (1 + tail.gated), dtype)
    return [y, tail.new_moments(x)] if tail.has_moments and moments is None else [y]


def _fake_backward(backend: str, grad_y: Tensor, *rest: Any) -> list[Tensor]:
    (weight, bias), (dtype, channels_last, for_residual) = rest[2:4], rest[8:11]
    channels = grad_y.shape[1] * (1 + TailPass(*rest[11:]).gated)
    grads = [layout.empty(grad_y, channels_last, channels, dtype)]
    if for_residual:
        grads.append(layout.empty_like(grad_y))
    if weight is not None or bias is not None:
        grads.append(grad_y.new_empty(2 * channels, dtype=torch.float32))
    return grads


_OPERANDS = (
    "Tensor? residual, Tensor? weight, Tensor? bias, Tensor? moments, Tensor? lengths,"
    " Tensor? mask, Tensor? seed, ScalarType dtype, bool channels_last"
)
_OPTIONS = ", ".join(f"{kind.__name__} {name}" for name, kind in TailPass.__annotations__.items())
# Returns y, in that dtype and layout, and then the moments if it measured them.
_forward = library.register(
    "dropout_add",
    "forward",
    f"(str backend, Tensor x, {_OPERANDS}, {_OPTIONS}) -> Tensor[]",
    _fake_forward,
)
# Returns the gradient of x, in that dtype and layout, then the residual's if `for_residual`, and
# then the flat float32 gradient of the norm's weight and bias if it has either.
_backward = library.register(
    "dropout_add",
    "backward",
    f"(str backend, Tensor grad_y, Tensor? x, {_OPERANDS}, bool for_residual, {_OPTIONS})"
    " -> Tensor[]",
    _fake_backward,
)


class _Tail(torch.autograd.Function):
    """Saves one of x and the sum s, if either, and the residual if backward computes s again."""

    @staticmethod
    def forward(ctx: Any, plan: Any, x: Tensor, residual: Tensor | None, *parameters: Any) -> Any:
        backend, passes, lengths, mask, seed, dtype, channels_last = plan
        ctx.options, affine = [own.options for own in passes], parameters or (None,) * 4
        ctx.backend, ctx.layouts = backend, (layout.is_channels_last(x), channels_last)
        ctx.dtype, ctx.has_residual, ctx.count = x.dtype, residual is not None, len(parameters)

        def run(own: _Pass, u: Tensor, others: tuple[Any, ...], *rest: Any) -> Any:
            fixed = own.fixed_moments()
            y, *measured = _forward(backend, u, *others, fixed, lengths, *rest, *own.options)
            if measured and u.numel() > 0:
                own.update(measured[0], lengths)
            return y, measured[0] if measured else fixed

        first, others = passes[0], (residual, *affine[:2])
        s = post_moments = None
        if len(passes) == 1:
            y, moments = run(first, x, others, mask, seed, dtype, channels_last)
        else:
            s, moments = run(first, x, others, None, seed, torch.float32, True)
            y, post_moments = run(
                passes[1], s, (None, *affine[2:]), mask, None, dtype, channels_last
            )
        kept: tuple[Tensor | None, ...] = (None, None, s)
        if first.options.reads_input:
            kept = (x, residual if first.options.post >= 0 or s is not None else None, None)
        ctx.save_for_backward(*kept, moments, post_moments, lengths, mask, seed, *affine)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        library.refuse_second_derivative("dropout")
        x, residual, s, moments, post_moments, lengths, mask, seed, *affine = ctx.saved_tensors
        backend, first, (x_last, y_last), wanted = (
            ctx.backend,
            ctx.options[0],
            ctx.layouts,
            ctx.needs_input_grad,
        )
        if backend == "triton":
            # Triton compiles a kernel per layout, and only the output's has been checked.
            grad_y = layout.arrange(grad_y, y_last)
        operands = (x, residual, *affine[:2], moments, lengths)
        post_grads: list[Tensor | None] = [None, None]
        if len(ctx.options) == 2:
            if s is None:
                s = _forward(backend, *operands, None, seed, torch.float32, True, *first)[0]
            rest = (post_moments, lengths, mask, None, torch.float32, True, False, *ctx.options[1])
            grad_y, *flat = _backward(backend, grad_y, s, None, *affine[2:], *rest)
            post_grads, mask = _split(flat, affine[2:]), None
        # Where nothing follows the sum, the residual's gradient needs no copy.
        passes_on = first.post < 0 and mask is None and lengths is None
        if passes_on and not wanted[1] and first.norm < 0:
            return (
                None,
                None,
                grad_y if wanted[2] else None,
                *[None, None, *post_grads][: ctx.count],
            )
        # Triton compiles a kernel for each choice here too, so it is always the same.
        for_residual = not passes_on and (ctx.has_residual if backend == "triton" else wanted[2])
        rest = (mask, seed, ctx.dtype, x_last, for_residual, *first)
        grad_x, *others = _backward(backend, grad_y, *operands, *rest)
        grad_residual = (others[0] if for_residual else grad_y) if wanted[2] else None
        if ctx.count == 0:
            return None, grad_x, grad_residual
        return None, grad_x, grad_residual, *_split(others, affine[:2]), *post_grads


def _split(grads: list[Tensor], affine: list[Tensor | None]) -> list[Tensor | None]:
    """The gradients of a norm's weight and bias, from the last of a pass's results."""
    if affine[0] is None and affine[1] is None:
        return [None, None]
    return [None if u is None else grad for u, grad in zip(affine, grads[-1].chunk(2), strict=True)]
