"""MS-TCN++'s dual dilated layer.

There is no activation between its two dilated convolutions and the 1×1 that fuses them, so the
three fold into one convolution of five taps. That takes 5 C×C products per frame instead of 8.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.ops import checks, dilated_conv1d, library
from dass_kernels.ops.dropout_add import dropout_add
from dass_kernels.ops.stage import DUAL_TAPS, Layers, try_stage
from dass_kernels.reference import dual_residual as reference
from dass_kernels.reference.dropout import dropout_of
from dass_kernels.reference.dual_residual import Convolution


def dual_residual(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    w_fusion: Tensor,
    b_fusion: Tensor | None,
    dilations: Sequence[int],
    *,
    dropout: float = 0.0,
    training: bool = False,
    lengths: Tensor | None = None,
) -> Tensor:
    """MS-TCN++'s layer, x + dropout(relu(fusion(cat(conv(x, w1, b1), conv(x, w2, b2))))).

    Args:
        x: (batch, C, frames).
        w1: (C, C, 3), the first dilated convolution.
        b1: (C,) or None.
        w2: (C, C, 3), the second dilated convolution.
        b2: (C,) or None.
        w_fusion: (C, 2·C, 1), the 1×1 convolution that fuses their results.
        b_fusion: (C,) or None.
        dilations: The dilations of `w1` and `w2`.
        dropout: The dropout probability.
        training: Whether dropout applies.
        lengths: (batch,) integers, each video's number of frames. Padding comes out zero.

    Returns:
        (batch, C, frames), in the memory layout of `x`.
    """
    checks.check_input(x)
    lengths = checks.checked_lengths(lengths, x)
    rate, channels = checks.dropout_rate(dropout, training), x.shape[1]
    if len(dilations) != 2:
        raise ValueError(f"a dual layer has two dilations, not {len(dilations)}")
    for dilation in dilations:
        checks.check_taps(3, dilation, causal=False)
    parameters = [w1, b1, w2, b2, w_fusion, b_fusion]
    shapes = [(channels, channels, 3), (channels,)] * 2 + [(channels, 2 * channels, 1), (channels,)]
    checks.check_parameters(("w1", "b1", "w2", "b2", "w_fusion", "b_fusion"), parameters, shapes, x)

    layers = Layers(parameters, dilations, DUAL_TAPS, False, True, rate)
    if (y := try_stage(x, layers, lengths)) is not None:
        return y
    branches, fusion = [(w1, b1), (w2, b2)], (w_fusion, b_fusion)
    narrow, wide = min(dilations), max(dilations)
    taps, spread = (3, 0) if wide == narrow else (DUAL_TAPS, wide - 2 * narrow)
    last = layout.is_channels_last(x)
    trains = library.wants_gradients(*parameters)
    backend = dilated_conv1d.backend_for(x, channels, taps, last, True, trains, 0.0, lengths)
    if backend == "reference":
        y = reference.dual_residual(x, branches, fusion, dilations, dropout_of(rate), lengths)
        return layout.arrange_like(y, x)
    options = (narrow, spread, False, 0.0, checks.product_dtype(x))
    with torch.autocast(x.device.type, enabled=False):
        weight, bias = _fold(branches, fusion, dilations)
    branch = dilated_conv1d.run(backend, x, weight, bias, lengths, None, options, last)
    return dropout_add(branch, x, dropout=rate, training=True, relu=True, lengths=lengths)


def _fold(
    branches: list[Convolution], fusion: Convolution, dilations: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The float32 weight and bias of the one equivalent convolution, its taps sorted by offset."""
    halves = fusion[0].float().flatten(1).chunk(2, 1)
    bias = halves[0].new_zeros(len(halves[0])) if fusion[1] is None else fusion[1].float()
    weights = []
    for half, (weight, own_bias) in zip(halves, branches, strict=True):
        weights.append((half @ weight.float().flatten(1)).view(weight.shape))
        if own_bias is not None:
            bias = torch.addmv(bias, half, own_bias.float())
    if dilations[0] == dilations[1]:
        return weights[0] + weights[1], bias
    narrow, wide = (
        w.unbind(2) for w in (weights if dilations[0] < dilations[1] else weights[::-1])
    )
    return torch.stack([wide[0], narrow[0], narrow[1] + wide[1], narrow[2], wide[2]], 2), bias
