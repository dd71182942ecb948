from collections.abc import Sequence

import torch
from torch import Tensor

from dass_kernels.reference.padding import frame_counts, real_frames, zero_padding

IGNORED_LABEL = -100


def labelled_frames(labels: Tensor, counts: Tensor) -> Tensor:
    return real_frames(counts, labels.shape[1])[:, 0] & (labels != IGNORED_LABEL)


def loss_weights(
    logits: Tensor, labels: Tensor, lengths: Tensor | None, weights: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (labels, entropy_weights, jump_weights).

    The labels are clamped to the classes. `entropy_weights` has each frame's weight in the
    cross-entropy, which is zero for ignored frames and padding. `jump_weights` has each video's
    weight in the smoothing term.
    """
    _, classes, frames = logits.shape
    counts = frame_counts(logits, lengths).clamp(0, frames)
    labelled = labelled_frames(labels, counts)
    known = labels.clamp(0, classes - 1)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    shares = (labelled if weights is None else torch.where(labelled, weights, 0)).to(dtype)
    totals = shares.sum(1, keepdim=True).clamp(min=torch.finfo(dtype).tiny)
    # On a GPU the labels are not checked beforehand, so a bad label makes the loss NaN.
    entropy_weights = (shares / totals).masked_fill_(labelled & (labels != known), torch.nan)
    jump_weights = smoothing / classes / (counts - 1).clamp(min=1).to(dtype)
    if labels.shape[0] != 1:
        videos = (counts > 0).sum().clamp(min=1)
        entropy_weights, jump_weights = entropy_weights / videos, jump_weights / videos
    return known.contiguous(), entropy_weights.contiguous(), jump_weights


def segmentation_loss(
    stages: Sequence[Tensor],
    labels: Tensor,
    lengths: Tensor | None,
    weights: Tensor | None,
    smoothing: float,
    cap: float,
) -> Tensor:
    labels, entropy_weights, jump_weights = loss_weights(
        stages[0], labels, lengths, weights, smoothing
    )
    losses = []
    for logits in stages:
        logs = zero_padding(logits, lengths).log_softmax(1, dtype=entropy_weights.dtype)
        entropy = -logs.gather(1, labels[:, None])[:, 0]
        jumps = (logs[:, :, 1:] - logs.detach()[:, :, :-1]).square().clamp(max=cap)
        jumps = zero_padding(jumps.sum(1, keepdim=True), None if lengths is None else lengths - 1)
        losses.append((entropy_weights * entropy).sum() + (jump_weights * jumps.sum((1, 2))).sum())
    return torch.stack(losses).sum()
