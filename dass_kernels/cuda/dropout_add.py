from torch import Tensor

from dass_kernels import cuda, layout
from dass_kernels.cuda.arguments import batch, dropout, queue, view


def forward(
    x: Tensor,
    gate: Tensor | None,
    residual: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
    rate: float,
) -> Tensor:
    y = layout.empty_like(x)
    if y.numel() > 0:
        views = map(view, (x, gate, residual, y))
        cuda.native().dropout_add(queue(x), batch(x, lengths), *views, dropout(rate, seed))
    return y
