"""The smoothing term of `segmentation_loss(over="frames")`, which checks the arguments."""

from typing import Any

import torch
from torch import Tensor

from dass_kernels import dispatch, layout
from dass_kernels.gpu import first_use
from dass_kernels.gpu.variant import Variant
from dass_kernels.ops import library
from dass_kernels.reference import frame_smoothing as reference


def frame_smoothing(
    stages: list[Tensor],
    features: Tensor | None,
    lengths: Tensor | None,
    smoothing: float,
    cap: float,
    sigma: float,
) -> Tensor:
    def describe() -> Variant:
        # The kernels read the logits as float32, so the features' form is what tells calls apart.
        return Variant.of(
            "frame_smoothing",
            stages[0] if features is None else features,
            torch.float32,
            [stages[0].shape[1]],
            features=features is not None,
            lengths=lengths is not None,
            gradients=library.wants_gradients(*stages),
        )

    # The rest of the loss runs on `cuda`, so forcing that backend must not refuse this one term.
    is_cuda = dispatch.requested() == "cuda"
    backend = "reference" if is_cuda else dispatch.select(stages[0], "frame_smoothing", describe)
    return _run(backend, stages, features, lengths, smoothing, cap, sigma)


def _run(
    backend: str,
    stages: list[Tensor],
    features: Tensor | None,
    lengths: Tensor | None,
    smoothing: float,
    cap: float,
    sigma: float,
) -> Tensor:
    if backend == "reference":
        weights = None if features is None else reference.similarity(features, lengths, sigma)
        return smoothing * reference.frame_smoothing(stages, weights, lengths, cap)
    logits = torch.stack(stages).float().contiguous()
    fixed = None if features is None else features.detach()
    if fixed is not None:
        fixed = fixed.float() if fixed.dtype == torch.float64 else fixed
        fixed = layout.arrange(fixed, layout.is_channels_last(fixed))
    loss: Tensor = _Smoothing.apply(backend, logits, fixed, lengths, smoothing, cap, sigma)
    if features is None or not library.wants_gradients(features):
        return loss
    # Features are rarely trained. This term is zero, and carries their gradient.
    weights, constants = reference.similarity(features, lengths, sigma), logits.detach().unbind()
    zero = reference.frame_smoothing(constants, weights - weights.detach(), lengths, cap)
    return loss + smoothing * zero


@first_use.trial("frame_smoothing")
def _trial(backend: str, sample: first_use.Sample) -> Tensor:
    channels, classes = sample.variant.widths
    shape, features = (sample.videos, classes, sample.frames), None
    stages = [sample.parameter(sample.integers(*shape)) for _ in range(2)]
    if sample.has("features"):
        values = sample.integers(sample.videos, channels, sample.frames, density=4 / channels)
        features = sample.input(grad=False, values=values)
    # The gradient is discontinuous at the cap, so the cap is set far above every Δ².
    return _run(backend, stages, features, sample.lengths, 0.5 * classes, 100.0, 1.5)


# The logits are the stacked stages, contiguous float32, and the features are dense. Returns the
# loss and the logits' gradient, so backward only has to scale that gradient.
_forward = library.register(
    "frame_smoothing",
    "forward",
    "(str backend, Tensor logits, Tensor? features, Tensor? lengths, float smoothing, float cap,"
    " float sigma) -> (Tensor, Tensor)",
    lambda backend, logits, *_: (logits.new_empty(()), logits.new_empty(logits.shape)),
)


class _Smoothing(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        logits: Tensor,
        features: Tensor | None,
        lengths: Tensor | None,
        smoothing: float,
        cap: float,
        sigma: float,
    ) -> Any:
        loss, grad = _forward(backend, logits, features, lengths, smoothing, cap, sigma)
        ctx.save_for_backward(grad)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> Any:
        library.refuse_second_derivative("loss")
        return None, ctx.saved_tensors[0] * grad_loss, *[None] * 5
