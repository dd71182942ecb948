from collections.abc import Sequence

import torch
from torch import Tensor

from dass_kernels.reference.padding import zero_padding


def segmentation_loss(
    stages: Sequence[Tensor],
    labels: Tensor,
    lengths: Tensor | None,
    entropy_weights: Tensor,
    jump_weights: Tensor,
    cap: float,
) -> Tensor:
    """The weights are by frame and by video, and zero where a frame or a video does not count."""
    losses = []
    for logits in stages:
        logs = zero_padding(logits, lengths).log_softmax(1, dtype=entropy_weights.dtype)
        entropy = -logs.gather(1, labels[:, None])[:, 0]
        jumps = (logs[:, :, 1:] - logs.detach()[:, :, :-1]).square().clamp(max=cap)
        jumps = zero_padding(jumps.sum(1, keepdim=True), None if lengths is None else lengths - 1)
        losses.append((entropy_weights * entropy).sum() + (jump_weights * jumps.sum((1, 2))).sum())
    return torch.stack(losses).sum()
