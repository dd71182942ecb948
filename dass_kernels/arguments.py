"""Kernel arguments that the CPU and GPU backends share."""

from typing import NamedTuple

import torch
from torch import Tensor

from dass_kernels.reference.segmentation_loss import loss_weights


class Taps(NamedTuple):
    """The frames that a convolution reads.

    Tap k of frame t reads frame t + first + k·step. The first and last taps lie `spread` frames
    further out, which lets one convolution stand for the two of a dual layer.
    """

    size: int
    first: int
    step: int
    spread: int = 0

    @staticmethod
    def of(
        kernel_size: int, dilation: int, causal: bool, spread: int = 0, ahead: bool = False
    ) -> "Taps":
        reach = (kernel_size - 1) * dilation
        return Taps(
            kernel_size, 0 if ahead else -reach if causal else -reach // 2, dilation, spread
        )

    def negated(self) -> "Taps":
        """The taps that carry a gradient back to the input."""
        return Taps(self.size, -self.first, -self.step, -self.spread)


class LossOperands(NamedTuple):
    """The tensors of the `cpu` and `triton` loss kernels, in the order of their arguments.

    Torch computes the weights beforehand. The kernel fills `losses` and `grad`.
    """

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
        weighed = loss_weights(stages[0], labels, lengths, weights, smoothing)
        logits = torch.stack(stages).float().contiguous()
        losses = logits.new_empty((len(stages), *labels.shape))
        return LossOperands(logits, *weighed, losses, logits.new_empty(logits.shape))
