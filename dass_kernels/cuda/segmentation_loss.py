from torch import Tensor

from dass_kernels import cuda
from dass_kernels.cuda.arguments import address, batch, stream


def loss_and_gradient(
    logits: Tensor,
    labels: Tensor,
    entropy_weights: Tensor,
    jump_weights: Tensor,
    losses: Tensor,
    grad: Tensor,
    lengths: Tensor | None,
    cap: float,
) -> None:
    cuda.native().segmentation_loss(
        stream(logits),
        batch(logits[0], lengths),
        logits.shape[0],
        logits.shape[2],
        cap,
        *map(address, (logits, labels, entropy_weights, jump_weights, losses, grad)),
    )
