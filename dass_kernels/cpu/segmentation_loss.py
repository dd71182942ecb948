from torch import Tensor

from dass_kernels.arguments import LossOperands
from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, batch


def forward(
    labels: Tensor,
    stages: list[Tensor],
    lengths: Tensor | None,
    weights: Tensor | None,
    smoothing: float,
    cap: float,
) -> tuple[Tensor, Tensor]:
    operands = LossOperands.of(stages, labels, lengths, weights, smoothing)
    count, _, classes, _ = operands.logits.shape
    videos = batch(operands.logits[0], lengths)
    native.segmentation_loss(videos, count, classes, cap, *map(address, operands))
    return operands.losses.sum(), operands.grad
