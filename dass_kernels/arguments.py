"""Kernel arguments that the CPU and GPU backends share."""

from typing import NamedTuple

import torch
from torch import Tensor

from dass_kernels.reference.conv_block import NORMS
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


class TailPass(NamedTuple):
    """post(residual + dropout(activation(norm(x)))) · mask, as the `dropout_add` kernels take it.

    A norm is its place in `NORMS`, and an activation its `code`. A missing one is −1. The moments
    of a batch or instance norm are (3, groups, channels): the means, the variances and the unbiased
    variances.
    """

    norm: int = -1
    measures: bool = False  # whether the moments are those of x, and so have a gradient
    eps: float = 0.0
    activation: int = -1
    slope: float = 0.0
    gated: bool = False  # whether the sigmoid of the second half multiplies the first half
    rate: float = 0.0
    channel_dropout: bool = False
    post: int = -1
    post_slope: float = 0.0

    @property
    def has_moments(self) -> bool:
        return 0 <= self.norm < 2

    @property
    def reads_input(self) -> bool:
        """Whether backward needs x."""
        return self.gated or max(self.norm, self.activation, self.post) >= 0

    def new_moments(self, x: Tensor) -> Tensor:
        groups = x.shape[0] if NORMS[self.norm] == "instance" else 1
        return x.new_empty((3, groups, x.shape[1]), dtype=torch.float32)
