import torch
from torch import Tensor

from dass_kernels import cuda
from dass_kernels.cuda.arguments import DTYPES, address, batch, queue, view


def forward(
    labels: Tensor,
    stages: list[Tensor],
    lengths: Tensor | None,
    weights: Tensor | None,
    smoothing: float,
    cap: float,
) -> tuple[Tensor, Tensor]:
    first = stages[0]
    loss = first.new_empty((), dtype=torch.float32)
    grad = loss.new_empty((len(stages), *first.shape))
    if first.numel() == 0:
        return loss.zero_(), grad
    if any(stage.dtype != first.dtype for stage in stages):
        stages = [stage.float() for stage in stages]
    labels, weights = labels.contiguous(), None if weights is None else weights.float().contiguous()
    cuda.native().loss(
        queue(first), batch(first, lengths), list(map(view, stages)), address(labels),
        address(weights), smoothing, cap, address(loss), address(grad),
    )  # fmt: skip
    return loss, grad


def backward(grad: Tensor, grad_loss: Tensor, dtype: torch.dtype) -> Tensor:
    grad, scaled = grad.contiguous(), grad.new_empty(grad.shape, dtype=dtype)
    if grad.numel() > 0:
        values = (address(grad), grad.numel(), address(scaled), DTYPES[dtype], address(grad_loss))
        cuda.native().scale(queue(grad), *values)
    return scaled
