from torch import Tensor

from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, batch


def forward(
    logits: Tensor,
    labels: Tensor,
    lengths: Tensor | None,
    entropy_weights: Tensor,
    jump_weights: Tensor,
    cap: float,
) -> tuple[Tensor, Tensor]:
    stages, videos, classes, frames = logits.shape
    losses, grad = logits.new_empty((stages, videos, frames)), logits.new_empty(logits.shape)
    native.segmentation_loss(
        batch(logits[0], lengths),
        stages,
        classes,
        cap,
        *map(address, (logits, labels, entropy_weights, jump_weights, losses, grad)),
    )
    return losses, grad
