import torch
from torch import Tensor

from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, batch
from dass_kernels.reference.segmentation_loss import weigh


def forward(
    labels: Tensor,
    stages: list[Tensor],
    lengths: Tensor | None,
    weights: Tensor | None,
    smoothing: float,
    cap: float,
) -> tuple[Tensor, Tensor]:
    labels, entropy_weights, jump_weights = weigh(stages[0], labels, lengths, weights, smoothing)
    logits = torch.stack(stages).float().contiguous()
    count, videos, classes, frames = logits.shape
    losses, grad = logits.new_empty((count, videos, frames)), logits.new_empty(logits.shape)
    native.segmentation_loss(
        batch(logits[0], lengths),
        count,
        classes,
        cap,
        *map(address, (logits, labels, entropy_weights, jump_weights, losses, grad)),
    )
    return losses.sum(), grad
