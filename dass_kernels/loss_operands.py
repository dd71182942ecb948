"""The loss's tensors, for the kernels that leave the weighing of frames to torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from dass_kernels.reference.segmentation_loss import weigh


class LossOperands(NamedTuple):
    """In the order of the kernels' arguments. They fill the last two."""

    logits: Tensor  # (stages, videos, classes, frames)
    labels: Tensor
    entropy_weights: Tensor
    jump_weights: Tensor
    losses: Tensor  # (stages, videos, frames)
    grad: Tensor

    @staticmethod
    def of(
        stages: list[Tensor],
        labels: Tensor,
        lengths: Tensor | None,
        weights: Tensor | None,
        smoothing: float,
    ) -> "LossOperands":
        weighed = weigh(stages[0], labels, lengths, weights, smoothing)
        logits = torch.stack(stages).float().contiguous()
        losses = logits.new_empty((len(stages), *labels.shape))
        return LossOperands(logits, *weighed, losses, logits.new_empty(logits.shape))
