from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dass_kernels.reference.padding import real_frames

IGNORED_LABEL = -100


def segmentation_loss(
    stages: Sequence[Tensor],
    labels: Tensor,
    lengths: Tensor | None = None,
    *,
    smoothing: float = 0.15,
    cap: float = 16.0,
) -> Tensor:
    """MS-TCN's loss: cross-entropy plus truncated smoothing, summed over the stages.

    A batch gives the mean of what its videos give alone. Videos without frames do not count.
    """
    videos, classes, frames = stages[0].shape
    if labels.shape != (videos, frames):
        raise ValueError(f"labels must have shape {(videos, frames)}, not {tuple(labels.shape)}")
    if lengths is None:
        lengths = labels.new_full((videos,), frames)
    lengths = lengths.to(labels.device)
    real = real_frames(lengths, frames)
    labels = torch.where(real[:, 0], labels, IGNORED_LABEL)

    dtype = torch.promote_types(stages[0].dtype, torch.float32)
    labelled = (labels != IGNORED_LABEL).sum(1).clamp(min=1).to(dtype)
    steps = (classes * (lengths - 1)).clamp(min=1).to(dtype)
    losses = torch.zeros_like(steps)
    for logits in stages:
        log_probabilities = logits.log_softmax(1, dtype=dtype)
        entropy = F.nll_loss(log_probabilities, labels, reduction="none").sum(1)
        jumps = log_probabilities[:, :, 1:] - log_probabilities.detach()[:, :, :-1]
        roughness = (jumps.square().clamp(max=cap).sum(1) * real[:, 0, 1:]).sum(1)
        losses = losses + entropy / labelled + smoothing * roughness / steps
    return losses.sum() / (lengths > 0).sum().clamp(min=1)
