from torch import Tensor

from dass_kernels import cuda
from dass_kernels.cuda.arguments import address, batch, mask, products, stream, view
from dass_kernels.gpu.arguments import Dropout, Precision
from dass_kernels.taps import Taps


def weight_grads(
    x: Tensor,
    grad: Tensor,
    partials: Tensor,
    lengths: Tensor | None,
    taps: Taps,
    dilations: Tensor | None,
    dropout: Dropout,
    precision: Precision,
) -> None:
    cuda.native().weight_grads(
        stream(x),
        batch(x, lengths),
        products(precision),
        view(x),
        view(grad),
        taps,
        address(dilations),
        1 if dilations is None else len(dilations),
        len(partials),
        mask(dropout),
        address(partials),
    )
