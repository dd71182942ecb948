from collections.abc import Sequence

from torch import Tensor

from dass_kernels.reference.activation import RELU, Activation, activate
from dass_kernels.reference.dilated_conv1d import convolve
from dass_kernels.reference.dropout import Drop
from dass_kernels.reference.instance_norm import instance_norm
from dass_kernels.reference.padding import zero_padding
from dass_kernels.reference.window_attention import Window, key_biases, window_attention

Convolution = tuple[Tensor, Tensor]


def convolution_shapes(width: int, keys: int, values: int) -> list[tuple[int, int, int]]:
    """The shapes of the dilated, query, key, value, out and pointwise weights."""
    pointwise = [(keys, width), (keys, width), (values, width), (width, values), (width, width)]
    return [(width, width, 3), *((outs, ins, 1) for outs, ins in pointwise)]


def attention_residual(
    x: Tensor,
    memory: Tensor | None,
    convolutions: Sequence[Convolution],
    dilation: int,
    window: Window,
    alpha: float,
    drop: Drop,
    lengths: Tensor | None,
    mask: Tensor | None = None,
    activation: Activation = RELU,
) -> Tensor:
    def apply(index: int, u: Tensor, dilation: int = 1) -> Tensor:
        return zero_padding(convolve(u, *convolutions[index], dilation, False), lengths)

    def masked(u: Tensor) -> Tensor:
        return u if mask is None else u * mask

    x = zero_padding(x, lengths)
    mask = None if mask is None else zero_padding(mask, lengths)
    gated = zero_padding(activate(apply(0, x, dilation), activation), lengths)
    normed = instance_norm(gated, lengths)
    q, k = apply(1, normed), apply(2, normed)
    v = apply(3, normed if memory is None else zero_padding(memory, lengths))
    biases = None if mask is None else key_biases(mask, x.dtype)
    attended = window_attention(q, k, masked(v), window, q.shape[1] ** -0.5, lengths, biases)
    mixed = gated + alpha * masked(apply(4, activate(attended, activation)))
    return masked(x + drop(apply(5, mixed), 0))
