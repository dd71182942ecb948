from torch import Tensor

from dass_kernels import cuda
from dass_kernels.cuda.arguments import address, batch, mask, products, stream, view
from dass_kernels.cuda.weight_grads import weight_grads
from dass_kernels.gpu.arguments import Dropout, Precision
from dass_kernels.taps import Taps

__all__ = ["DEPTH_LAST", "convolve", "weight_grads"]

# Whether the axis that a product sums over is the contiguous one of its packed weights.
DEPTH_LAST = False


def convolve(
    source: Tensor,
    target: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    taps: Taps,
    dropout: Dropout,
    precision: Precision,
    *,
    drops_output: bool,
) -> None:
    cuda.native().convolve(
        stream(source),
        batch(source, lengths),
        products(precision),
        view(source),
        view(target),
        taps,
        address(weights),
        address(bias),
        mask(dropout),
        drops_output,
    )
