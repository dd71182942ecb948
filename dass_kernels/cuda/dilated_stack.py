from typing import Any

from torch import Tensor

from dass_kernels import cuda
from dass_kernels.cuda.arguments import address, batch, mask, products, stream, view
from dass_kernels.cuda.dilated_conv1d import DEPTH_LAST
from dass_kernels.cuda.weight_grads import weight_grads
from dass_kernels.gpu.arguments import Dropout, Precision
from dass_kernels.gpu.dilated_stack import LayerAbove, OwnLayer
from dass_kernels.taps import Taps

__all__ = ["DEPTH_LAST", "layer_backward", "layer_forward", "weight_grads"]


def layer_forward(
    x: Tensor,
    y: Tensor,
    x_copy: Tensor | None,
    hidden: Tensor | None,
    weights: Tensor,
    biases: Tensor,
    lengths: Tensor | None,
    taps: Taps,
    dropout: Dropout,
    frame_mask: Tensor | None,
    precision: Precision,
) -> None:
    cuda.native().layer_forward(
        stream(x),
        batch(x, lengths),
        products(precision),
        view(x),
        view(y),
        view(x_copy),
        view(hidden),
        taps,
        address(weights),
        address(biases),
        mask(dropout),
        address(frame_mask),
    )


def layer_backward(
    upstream: Tensor,
    grad: Tensor | None,
    above: LayerAbove | None,
    own: OwnLayer | None,
    lengths: Tensor | None,
    precision: Precision,
) -> None:
    of_above: tuple[Any, ...] = (view(None), Taps(0, 0, 0), 0)
    if above is not None:
        of_above = (view(above.hidden_grad), above.taps, address(above.weights))
    of_own: tuple[Any, ...] = (view(None), view(None), view(None), 0, mask(Dropout()), 0, 0, 0)
    if own is not None:
        of_own = (
            view(own.hidden),
            view(own.branch_grad),
            view(own.hidden_grad),
            address(own.weights),
            mask(own.dropout),
            address(own.mask),
            own.dilation,
            address(own.dilation_slot),
        )
    cuda.native().layer_backward(
        stream(upstream),
        batch(upstream, lengths),
        products(precision),
        view(upstream),
        view(grad),
        *of_above,
        *of_own,
    )
