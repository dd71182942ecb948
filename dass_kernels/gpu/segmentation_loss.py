from typing import Any

from torch import Tensor

from dass_kernels.gpu.arguments import on_device_of


def forward(
    kernels: Any,
    logits: Tensor,
    labels: Tensor,
    lengths: Tensor | None,
    entropy_weights: Tensor,
    jump_weights: Tensor,
    cap: float,
) -> tuple[Tensor, Tensor]:
    stages, videos, _, frames = logits.shape
    losses, grad = logits.new_empty((stages, videos, frames)), logits.new_empty(logits.shape)
    if logits.numel() > 0:
        with on_device_of(logits[0]):
            kernels.loss_and_gradient(
                logits, labels, entropy_weights, jump_weights, losses, grad, lengths, cap
            )
    return losses, grad
