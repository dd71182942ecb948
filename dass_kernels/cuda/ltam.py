from torch import Tensor

from dass_kernels import cuda, layout
from dass_kernels.cuda.arguments import address, batch, queue, view
from dass_kernels.gpu.arguments import new_ltam_weights


def forward(
    x: Tensor, lengths: Tensor | None, radius: int, scale: float, per_frame: bool
) -> tuple[Tensor, Tensor]:
    attention = new_ltam_weights(x, radius)
    return backward(None, x, attention, lengths, scale, per_frame), attention


def backward(
    grad_y: Tensor | None,
    x: Tensor,
    attention: Tensor,
    lengths: Tensor | None,
    scale: float,
    per_frame: bool,
) -> Tensor:
    """Without `grad_y`, the same launches are the forward pass."""
    result, attention = layout.empty_like(x), attention.contiguous()
    if x.numel() > 0:
        options = (attention.shape[1] - 1, scale, per_frame, address(attention))
        cuda.native().ltam(queue(x), batch(x, lengths), options, *map(view, (x, grad_y, result)))
    return result
