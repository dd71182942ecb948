from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from dass_kernels import dispatch
from dass_kernels.gpu import first_use
from dass_kernels.gpu.variant import Variant
from dass_kernels.ops import checks, library
from dass_kernels.ops.frame_smoothing import frame_smoothing
from dass_kernels.reference import segmentation_loss as reference
from dass_kernels.reference.padding import frame_counts, zero_padding
from dass_kernels.reference.segmentation_loss import IGNORED_LABEL, labelled_frames


def segmentation_loss(
    stages: Sequence[Tensor] | Tensor,
    labels: Tensor,
    *,
    lengths: Tensor | None = None,
    smoothing: float = 0.15,
    cap: float = 16.0,
    weights: Tensor | None = None,
    class_weights: Tensor | None = None,
    pooled: bool = False,
    over: Literal["classes", "frames"] = "classes",
    features: Tensor | None = None,
    sigma: float = 1.0,
) -> Tensor:
    """MS-TCN's loss: cross-entropy plus truncated smoothing, summed over the stages.

    The smoothing term is the mean of min(Δ², cap), where Δ is the change of a log-probability from
    the previous frame. The previous frame gets no gradient from it.

    Args:
        stages: Each stage's logits, (batch, classes, frames), or one tensor that stacks them.
        labels: (batch, frames), int64. A label of −100 adds no cross-entropy. For classes that may
            overlap, give 0, 1 or −100 as (batch, classes, frames). Each class of each video is then
            a video of its own with two classes, whose logits are 0 and the class's own.
        lengths: (batch,) integers, each video's number of frames.
        smoothing: The weight of the smoothing term.
        cap: The upper limit of Δ².
        weights: (batch, frames). They make the cross-entropy a weighted mean, and get no gradient.
        class_weights: (classes,). Each frame's weight is multiplied by that of its label.
        pooled: Whether the cross-entropy is one mean over the batch's frames, as torch's is.
        over: The axis of the smoothing term's softmax. ASRF's code has "frames": it compares the
            softmax of all frames but the first with that of all but the last, and detaches neither.
        features: (batch, channels, frames), for ASRF's smoothing. Each Δ² is weighted by
            exp(−‖x[t] − x[t−1]‖ / (2·sigma²)) after the cap. It needs `over="frames"`.
        sigma: The width of that similarity.

    Returns:
        A scalar: the mean of the videos' own losses. Videos without frames are left out.
    """
    stages = list(stages)
    if labels.dim() == 3:
        if class_weights is not None or over != "classes":
            raise ValueError('labels for each class take neither class_weights nor over="frames"')
        stages, labels, lengths, weights = _as_binary_videos(stages, labels, lengths, weights)
    _check(stages, labels, weights)
    _check_options(stages[0], class_weights, over, features, sigma)
    lengths, classes = checks.checked_lengths(lengths, stages[0]), stages[0].shape[1]
    if checks.can_read_values(labels):
        labelled = labelled_frames(labels, frame_counts(stages[0], lengths))
        if (unknown := labelled & ((labels < 0) | (labels >= classes))).any():
            raise ValueError(
                f"labels must be from 0 to {classes - 1} or be {IGNORED_LABEL}, "
                f"not {int(labels[unknown][0])}"
            )
    if class_weights is not None:
        own = class_weights[labels.clamp(0, classes - 1)]
        weights = own if weights is None else own * weights
    weights = None if weights is None else weights.detach()
    smoothing, cap, pools = float(smoothing), float(cap), pooled and labels.shape[0] > 1
    if over == "classes" and not pools:
        return _dispatch(stages, labels, lengths, weights, smoothing, cap)

    videos = (stages, labels, lengths, weights)
    entropy = _dispatch(*(_as_one_video(*videos) if pools else videos), 0.0, cap)
    if over == "frames":
        return entropy + frame_smoothing(stages, features, lengths, smoothing, cap, float(sigma))
    unlabelled = torch.full_like(labels, IGNORED_LABEL)
    return entropy + _dispatch(stages, unlabelled, lengths, None, smoothing, cap)


def _as_binary_videos(
    stages: list[Tensor], labels: Tensor, lengths: Tensor | None, weights: Tensor | None
) -> tuple[list[Tensor], Tensor, Tensor | None, Tensor | None]:
    """The softmax of (0, z) is the sigmoid of z, so the same kernels serve."""
    if not stages or any(stage.shape != labels.shape for stage in stages):
        shapes = [tuple(stage.shape) for stage in stages]
        raise ValueError(f"labels {tuple(labels.shape)} need stages of that shape, not {shapes}")
    _check(stages, labels[:, 0], weights)
    lengths, classes = checks.checked_lengths(lengths, stages[0]), labels.shape[1]

    def for_each_class(values: Tensor) -> Tensor:
        return values[:, None].expand(-1, classes, *values.shape[1:]).flatten(0, 1)

    return (
        [torch.nn.functional.pad(stage.flatten(0, 1)[:, None], (0, 0, 1, 0)) for stage in stages],
        labels.flatten(0, 1),
        None if lengths is None else for_each_class(lengths),
        None if weights is None else for_each_class(weights),
    )


def _as_one_video(
    stages: list[Tensor], labels: Tensor, lengths: Tensor | None, weights: Tensor | None
) -> tuple[list[Tensor], Tensor, Tensor | None, Tensor | None]:
    """The videos end to end, their padding unlabelled."""
    labelled = labelled_frames(labels, frame_counts(stages[0], lengths))
    return (
        [zero_padding(stage, lengths).transpose(0, 1).flatten(1)[None] for stage in stages],
        labels.where(labelled, IGNORED_LABEL).flatten()[None],
        None,
        None if weights is None else weights.flatten()[None],
    )


def _dispatch(
    stages: list[Tensor],
    labels: Tensor,
    lengths: Tensor | None,
    weights: Tensor | None,
    smoothing: float,
    cap: float,
) -> Tensor:
    def describe() -> Variant:
        return Variant.of(
            "segmentation_loss",
            stages[0],
            weights=weights is not None,
            lengths=lengths is not None,
            gradients=library.wants_gradients(*stages),
        )

    backend = dispatch.select(stages[0], "segmentation_loss", describe)
    return _run(backend, stages, labels, lengths, weights, smoothing, cap)


def _run(
    backend: str,
    stages: list[Tensor],
    labels: Tensor,
    lengths: Tensor | None,
    weights: Tensor | None,
    smoothing: float,
    cap: float,
) -> Tensor:
    if backend == "reference":
        return reference.segmentation_loss(stages, labels, lengths, weights, smoothing, cap)
    if torch.compiler.is_compiling():
        # torch.compile refuses one tensor as two arguments of an autograd function.
        stages = [stage.view_as(stage) for stage in stages]
    loss: Tensor = _Loss.apply(backend, labels, lengths, weights, smoothing, cap, *stages)
    return loss


@first_use.trial("segmentation_loss")
def _trial(backend: str, sample: first_use.Sample) -> Tensor:
    shape, classes = (sample.videos, sample.frames), sample.variant.widths[0]
    labels = torch.randint(classes, shape, generator=sample.random)
    labels[:, ::7] = IGNORED_LABEL
    weights = sample.place(sample.integers(*shape) + 2) if sample.has("weights") else None
    # The gradient is discontinuous at the cap, so the cap is set far above every Δ².
    rest = (labels.to(sample.device), sample.lengths, weights, 0.5 * classes, 100.0)
    return _run(backend, [sample.input(), sample.input()], *rest)


def _check(stages: list[Tensor], labels: Tensor, weights: Tensor | None) -> None:
    if not stages or any(stage.shape != stages[0].shape for stage in stages):
        shapes = [tuple(stage.shape) for stage in stages]
        raise ValueError(f"stages must be one or more tensors of one shape, not {shapes}")
    checks.check_input(stages[0], "each stage")
    shape, device = (stages[0].shape[0], stages[0].shape[2]), stages[0].device
    for name, tensor in (("labels", labels), ("weights", weights)):
        if tensor is not None and (tensor.shape != shape or tensor.device != device):
            raise ValueError(
                f"{name} must have shape {shape} on {device}, "
                f"not {tuple(tensor.shape)} on {tensor.device}"
            )
    if labels.dtype != torch.int64:
        raise TypeError(f"labels must be int64, not {labels.dtype}")


def _check_options(
    logits: Tensor, class_weights: Tensor | None, over: str, features: Tensor | None, sigma: float
) -> None:
    (videos, classes, frames), device = logits.shape, logits.device
    if class_weights is not None and (class_weights.shape, class_weights.device) != (
        (classes,),
        device,
    ):
        raise ValueError(
            f"class_weights must have shape ({classes},) on {device}, "
            f"not {tuple(class_weights.shape)} on {class_weights.device}"
        )
    if over not in ("classes", "frames"):
        raise ValueError(f'over must be "classes" or "frames", not {over!r}')
    if features is None:
        return
    if over != "frames":
        raise ValueError('features weight ASRF\'s smoothing, so they need over="frames"')
    checks.check_input(features, "features")
    if features.shape[::2] != (videos, frames) or features.device != device:
        raise ValueError(
            f"features must have shape ({videos}, channels, {frames}) on {device}, "
            f"not {tuple(features.shape)} on {features.device}"
        )
    if not sigma > 0:
        raise ValueError(f"sigma must be positive, not {sigma}")


def _fake_forward(
    backend: str, labels: Tensor, stages: list[Tensor], *_: Any
) -> tuple[Tensor, Tensor]:
    loss = stages[0].new_empty((), dtype=torch.float32)
    return loss, loss.new_empty((len(stages), *stages[0].shape))


# Returns the loss and its gradient, so backward only has to scale that gradient.
_forward = library.register(
    "segmentation_loss",
    "forward",
    "(str backend, Tensor labels, Tensor[] stages, Tensor? lengths, Tensor? weights,"
    " float smoothing, float cap) -> (Tensor, Tensor)",
    _fake_forward,
)
_scale = library.register(
    "segmentation_loss",
    "backward",
    "(str backend, Tensor grad, Tensor grad_loss, ScalarType dtype) -> Tensor",
    lambda backend, grad, grad_loss, dtype: grad.new_empty(grad.shape, dtype=dtype),
)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        labels: Tensor,
        lengths: Tensor | None,
        weights: Tensor | None,
        smoothing: float,
        cap: float,
        *stages: Tensor,
    ) -> Any:
        loss, grad = _forward(backend, labels, list(stages), lengths, weights, smoothing, cap)
        ctx.save_for_backward(grad)
        dtypes = {stage.dtype for stage in stages}
        ctx.backend, ctx.dtype = backend, stages[0].dtype if len(dtypes) == 1 else torch.float32
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> Any:
        library.refuse_second_derivative("loss")
        (grad,) = ctx.saved_tensors
        # The cuda backend scales and converts the dtype together, which saves a launch per stage.
        on_cuda = ctx.backend == "cuda"
        grads = _scale("cuda", grad, grad_loss, ctx.dtype) if on_cuda else grad * grad_loss
        return *[None] * 6, *grads.unbind()
