from torch import Tensor

from dass_kernels import cuda
from dass_kernels.cuda.arguments import batch, mask, stream, view
from dass_kernels.gpu.arguments import Dropout


def drop_and_add(
    x: Tensor,
    gate: Tensor | None,
    residual: Tensor | None,
    y: Tensor,
    lengths: Tensor | None,
    dropout: Dropout,
) -> None:
    views = map(view, (x, gate, residual, y))
    cuda.native().dropout_add(stream(x), batch(x, lengths), *views, mask(dropout))
