from collections.abc import Sequence

from torch import Tensor

from dass_kernels.reference.dilated_conv1d import convolve
from dass_kernels.reference.dropout import Drop
from dass_kernels.reference.instance_norm import instance_norm
from dass_kernels.reference.padding import zero_padding
from dass_kernels.reference.window_attention import Window, window_attention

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
) -> Tensor:
    def apply(index: int, u: Tensor, dilation: int = 1) -> Tensor:
        return zero_padding(convolve(u, *convolutions[index], dilation, False), lengths)

    x = zero_padding(x, lengths)
    gated = apply(0, x, dilation).relu()
    normed = instance_norm(gated, lengths)
    q, k = apply(1, normed), apply(2, normed)
    v = apply(3, normed if memory is None else zero_padding(memory, lengths))
    attended = window_attention(q, k, v, window, q.shape[1] ** -0.5, lengths)
    return x + drop(apply(5, gated + alpha * apply(4, attended.relu())), 0)
