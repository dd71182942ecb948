from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dass_kernels import dispatch
from dass_kernels.gpu import first_use
from dass_kernels.gpu.variant import Variant
from dass_kernels.ops import checks, library
from dass_kernels.reference import segmentation_loss as reference
from dass_kernels.reference.padding import frame_counts, real_frames

IGNORED_LABEL = -100


def segmentation_loss(
    stages: Sequence[Tensor] | Tensor,
    labels: Tensor,
    *,
    lengths: Tensor | None = None,
    smoothing: float = 0.15,
    cap: float = 16.0,
    weights: Tensor | None = None,
) -> Tensor:
    """MS-TCN's loss: cross-entropy plus truncated smoothing, summed over the stages' logits.

    `weights`, one for each label and taken as constants, make the cross-entropy a weighted mean.
    A batch gives the mean of what its videos give alone. Videos without frames do not count.
    """
    stages = list(stages)
    _check(stages, labels, weights)
    lengths, classes = checks.checked_lengths(lengths, stages[0]), stages[0].shape[1]
    if checks.values_at_hand(labels):
        labelled = labelled_frames(labels, frame_counts(stages[0], lengths))
        if (unknown := labelled & ((labels < 0) | (labels >= classes))).any():
            raise ValueError(
                f"labels must lie in 0 to {classes - 1} or be {IGNORED_LABEL}, "
                f"not {int(labels[unknown][0])}"
            )

    def describe() -> Variant:
        return Variant.of(
            "segmentation_loss",
            stages[0],
            weights=weights is not None,
            lengths=lengths is not None,
            gradients=library.wants_gradients(*stages),
        )

    backend = dispatch.select(stages[0], "segmentation_loss", describe)
    return _run(backend, stages, labels, lengths, weights, float(smoothing), float(cap))


def _run(
    backend: str,
    stages: list[Tensor],
    labels: Tensor,
    lengths: Tensor | None,
    weights: Tensor | None,
    smoothing: float,
    cap: float,
) -> Tensor:
    _, classes, frames = stages[0].shape
    counts = frame_counts(stages[0], lengths).clamp(0, frames)
    labelled = labelled_frames(labels, counts)
    known = labels.clamp(0, classes - 1)
    unknown = labelled & (labels != known)
    dtype = torch.promote_types(stages[0].dtype, torch.float32)
    shares = (labelled if weights is None else torch.where(labelled, weights.detach(), 0)).to(dtype)
    totals = shares.sum(1, keepdim=True).clamp(min=torch.finfo(dtype).tiny)
    # Where the labels cannot be read without waiting, a bad one makes the loss NaN.
    entropy_weights = (shares / totals).masked_fill_(unknown, torch.nan)
    jump_weights = smoothing / classes / (counts - 1).clamp(min=1).to(dtype)
    if labels.shape[0] != 1:
        videos = (counts > 0).sum().clamp(min=1)
        entropy_weights, jump_weights = entropy_weights / videos, jump_weights / videos
    rest = (known.contiguous(), lengths, entropy_weights.contiguous(), jump_weights, cap)
    if backend == "reference":
        return reference.segmentation_loss(stages, *rest)
    loss: Tensor = _Loss.apply(backend, torch.stack(stages).float().contiguous(), *rest)
    return loss


@first_use.trial("segmentation_loss")
def _trial(backend: str, sample: first_use.Sample) -> Tensor:
    shape, classes = (sample.videos, sample.frames), sample.variant.widths[0]
    labels = torch.randint(classes, shape, generator=sample.random)
    labels[:, ::7] = IGNORED_LABEL
    weights = sample.place(sample.integers(*shape) + 2) if sample.has("weights") else None
    # The gradient jumps at the cap, so no square of a jump may come near it.
    rest = (labels.to(sample.device), sample.lengths, weights, 0.5 * classes, 100.0)
    return _run(backend, [sample.input(), sample.input()], *rest)


def labelled_frames(labels: Tensor, counts: Tensor) -> Tensor:
    return real_frames(counts, labels.shape[1])[:, 0] & (labels != IGNORED_LABEL)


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


def _fake_forward(backend: str, logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    stages, videos, _classes, frames = logits.shape
    return logits.new_empty((stages, videos, frames)), logits.new_empty(logits.shape)


# Returns each frame's loss and the gradient of their sum, so backward has only to scale that.
_forward = library.register(
    "segmentation_loss",
    "forward",
    "(str backend, Tensor logits, Tensor labels, Tensor? lengths, Tensor entropy_weights,"
    " Tensor jump_weights, float cap) -> (Tensor, Tensor)",
    _fake_forward,
)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        logits: Tensor,
        labels: Tensor,
        lengths: Tensor | None,
        entropy_weights: Tensor,
        jump_weights: Tensor,
        cap: float,
    ) -> Any:
        losses, grad = _forward(
            backend, logits, labels, lengths, entropy_weights, jump_weights, cap
        )
        ctx.save_for_backward(grad)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> Any:
        library.refuse_second_derivative("loss")
        return None, ctx.saved_tensors[0] * grad_loss, None, None, None, None, None
