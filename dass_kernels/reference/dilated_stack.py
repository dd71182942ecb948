from collections.abc import Sequence

from torch import Tensor

from dass_kernels.reference.activation import RELU, Activation, activate
from dass_kernels.reference.dilated_conv1d import convolve
from dass_kernels.reference.dropout import Drop
from dass_kernels.reference.padding import zero_padding

# The dilated convolution's weight and bias, then the 1×1's.
Layer = tuple[Tensor, Tensor | None, Tensor, Tensor | None]


def dilated_stack(
    x: Tensor,
    layers: Sequence[Layer],
    dilations: Sequence[int],
    causal: bool,
    drop: Drop,
    lengths: Tensor | None,
    mask: Tensor | None = None,
    ahead: bool = False,
    activation: Activation = RELU,
) -> Tensor:
    x = zero_padding(x, lengths)
    for index, ((w1, b1, w2, b2), dilation) in enumerate(zip(layers, dilations, strict=True)):
        hidden = activate(convolve(x, w1, b1, dilation, causal, ahead), activation)
        branch = drop(convolve(hidden, w2, b2, 1, causal=False), index)
        x = zero_padding(x + branch if mask is None else (x + branch) * mask, lengths)
    return x
