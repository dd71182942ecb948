"""DiffAct's layer. It is composed of other ops, except in inference on a CPU, where it is one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dass_kernels import dispatch
from dass_kernels.ops import checks, library
from dass_kernels.ops.conv_block import conv_block
from dass_kernels.ops.dilated_conv1d import projection
from dass_kernels.ops.dropout_add import dropout_add
from dass_kernels.ops.window_attention import window_attention
from dass_kernels.reference.conv_block import Norm

INSTANCE_NORM = Norm("instance")
# In a wider layer the products dominate, and the convolution's own kernel needs fewer of them.
_MAX_WIDTH, _MAX_TAPS = 128, 15
_NAMES = [
    f"{part} {kind}" for part in ("conv", "qkv", "inner", "outer") for kind in ("weight", "bias")
]


def tap_layer(
    x: Tensor,
    parameters: Sequence[Tensor],
    dilation: int,
    *,
    share: Tensor | None = None,
    dropout: float = 0.0,
    lengths: Tensor | None = None,
) -> Tensor:
    """x + outer(relu(inner(instance_norm(conv(u) + attention(qkv(u)))))), where u = dropout(x).

    Args:
        x: (batch, C, frames), with two frames or more. Its padding must be finite.
        parameters: The weights and biases of conv (C, C, taps), qkv (3·C, C, 1), inner and outer.
        dilation: That of the convolution, over whose taps the attention runs.
        share: (batch, 2·C, frames), which is added to the queries and keys.
        dropout: The dropout probability.
        lengths: (batch,) integers, each video's number of frames. The padding is undefined.
    """
    checks.check_input(x)
    lengths, (videos, width, frames) = checks.checked_lengths(lengths, x), x.shape
    conv, qkv, inner, outer = (parameters[first : first + 2] for first in range(0, 8, 2))
    taps = conv[0].shape[-1]
    if (
        not (dropout or library.wants_gradients(x, share, *parameters))
        and dispatch.select(x) == "cpu"
        and all(own is None or own.dtype == torch.float32 for own in (x, share, *parameters))
        and checks.product_dtype(x) == torch.float32
        and width <= _MAX_WIDTH
        and taps <= _MAX_TAPS
        and x.numel() > 0
        and (share is None or (share.shape == (videos, 2 * width, frames) and share.is_cpu))
    ):
        checks.check_taps(taps, dilation, False)
        shapes = [(width, width, taps), (3 * width, width, 1), *[(width, width, 1)] * 2]
        checks.check_parameters(_NAMES, parameters, checks.with_biases(shapes), x)
        y: Tensor = _forward("cpu", x, list(parameters), share, lengths, dilation)
        return y

    u = dropout_add(x, dropout=dropout, training=True, lengths=lengths) if dropout else x
    # The attention is fastest channels first, and the convolutions channels last.
    q, k, v = projection(u, *qkv, lengths=lengths, channels_last=False).chunk(3, 1)
    if share is not None:
        q, k = (own + added for own, added in zip((q, k), share.chunk(2, 1), strict=True))
    attended = window_attention(q, k, v, taps, dilation=dilation, soft=True, lengths=lengths)
    options: Any = {"lengths": lengths, "channels_last": True}
    normed = conv_block(
        u, *conv, dilation=dilation, residual=attended, post=INSTANCE_NORM, **options
    )
    hidden = conv_block(normed, *inner, activation="relu", **options)
    return projection(hidden, *outer, **options) + x


_forward = library.register(
    "tap_layer",
    "forward",
    "(str backend, Tensor x, Tensor[] parameters, Tensor? share, Tensor? lengths, int dilation)"
    " -> Tensor",
    lambda backend, x, *_: x.new_empty(x.shape),
)
