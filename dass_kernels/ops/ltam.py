import math
from typing import Any, Literal

import torch
from torch import Tensor

from dass_kernels import dispatch, layout
from dass_kernels.gpu import first_use
from dass_kernels.gpu.variant import Variant
from dass_kernels.ops import checks, library
from dass_kernels.reference import ltam as reference

Scale = float | Literal["mean"] | None


def ltam(
    x: Tensor, window: int = 151, *, scale: Scale = None, lengths: Tensor | None = None
) -> Tensor:
    """Local temporal attention (LTAM): one softmax over lags per video, shared by all its frames.

        s[l] = scale · Σ_c Σ_t x[c,t] · x[c,t+l]        a = softmax(s)
        y[c,t] = ½ (x[c,t] + Σ_l a[l] · x[c,t+l])

    Args:
        x: (batch, channels, frames).
        window: The number of lags l, which are centred on 0. It must be odd.
        scale: The factor on the scores: a number, None for the published 1 / (64 · window), or
            "mean" for 1 / (channels · frames) with each video's own number of frames.
        lengths: (batch,) integers, each video's number of frames. Padding comes out zero.

    Returns:
        (batch, channels, frames), in the memory layout of `x`.
    """
    checks.check_input(x)
    lengths = checks.checked_lengths(lengths, x)
    checks.check_centred_window(window)
    factor, per_frame = score_factor(scale, window, x.shape[1])

    def describe() -> Variant:
        return Variant.of(
            "ltam",
            x,
            taps=window,
            per_frame=per_frame,
            lengths=lengths is not None,
            gradients=library.wants_gradients(x),
        )

    return _run(dispatch.select(x, "ltam", describe), x, lengths, window // 2, factor, per_frame)


def _run(
    backend: str, x: Tensor, lengths: Tensor | None, radius: int, factor: float, per_frame: bool
) -> Tensor:
    if backend == "reference":
        return layout.arrange_like(reference.ltam(x, radius, factor, per_frame, lengths), x)
    y: Tensor = _Ltam.apply(backend, x, lengths, radius, factor, per_frame)
    return y


@first_use.trial("ltam")
def _trial(backend: str, sample: first_use.Sample) -> Tensor:
    x, per_frame = sample.input(), sample.has("per_frame")
    # The scores then differ by a few units, so no lag takes all the weight.
    factor = 4 / x.shape[1] / (1 if per_frame else sample.frames)
    return _run(backend, x, sample.lengths, sample.variant.taps // 2, factor, per_frame)


def score_factor(scale: Scale, window: int, channels: int) -> tuple[float, bool]:
    """The factor on the scores, and whether to divide it by each video's number of frames."""
    if scale is None:
        return 1 / (64 * window), False
    if scale == "mean":
        return 1 / channels, True
    if isinstance(scale, int | float) and -math.inf < scale < math.inf:
        return float(scale), False
    raise ValueError(f'scale must be None, "mean" or a finite number, not {scale!r}')


def _fake_forward(
    backend: str, x: Tensor, lengths: Tensor | None, radius: int, *_: Any
) -> tuple[Tensor, Tensor]:
    return layout.empty_like(x), x.new_empty((x.shape[0], radius + 1), dtype=torch.float64)


def _fake_backward(backend: str, grad_y: Tensor, x: Tensor, *_: Any) -> Tensor:
    return layout.empty_like(x)


_forward = library.register(
    "ltam",
    "forward",
    "(str backend, Tensor x, Tensor? lengths, int radius, float scale, bool per_frame)"
    " -> (Tensor, Tensor)",
    _fake_forward,
)
_backward = library.register(
    "ltam",
    "backward",
    "(str backend, Tensor grad_y, Tensor x, Tensor attention, Tensor? lengths, float scale,"
    " bool per_frame) -> Tensor",
    _fake_backward,
)


class _Ltam(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        x: Tensor,
        lengths: Tensor | None,
        radius: int,
        scale: float,
        per_frame: bool,
    ) -> Any:
        y, attention = _forward(backend, x, lengths, radius, scale, per_frame)
        ctx.save_for_backward(x, attention, lengths)
        ctx.backend, ctx.options = backend, (scale, per_frame)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        library.refuse_second_derivative("ltam")
        grad_x = _backward(ctx.backend, grad_y, *ctx.saved_tensors, *ctx.options)
        return None, grad_x, None, None, None, None
