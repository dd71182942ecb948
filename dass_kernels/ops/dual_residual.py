"""MS-TCN++'s dual dilated layer.

There is no activation between its two dilated convolutions and the 1×1 that fuses them, so the
three fold into one convolution of five taps. That takes 5 C×C products per frame instead of 8.
Other kernels, and one-sided ones, stay two convolutions, and the 1×1 folds into their weights.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dass_kernels import dispatch, layout
from dass_kernels.arguments import Taps
from dass_kernels.ops import checks, dilated_conv1d, library
from dass_kernels.ops.conv_block import conv_block
from dass_kernels.ops.dropout_add import dropout_add
from dass_kernels.ops.linear import linear
from dass_kernels.ops.stage import DUAL_TAPS, Layers, try_stage
from dass_kernels.reference import dual_residual as reference
from dass_kernels.reference.activation import Activation, checked_activation
from dass_kernels.reference.dropout import dropout_of
from dass_kernels.reference.dual_residual import Convolution
from dass_kernels.reference.padding import zero_padding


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
    causal: bool = False,
    ahead: bool = False,
    activation: str | Activation = "relu",
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """MS-TCN++'s layer, x + dropout(relu(fusion(cat(conv(x, w1, b1), conv(x, w2, b2))))).

    Args:
        x: (batch, C, frames).
        w1: (C, C, kernel_size), the first dilated convolution. A centred one needs an odd size.
        b1: (C,) or None.
        w2: The second dilated convolution, which may have another kernel size.
        b2: (C,) or None.
        w_fusion: (C, 2·C, 1), the 1×1 convolution that fuses their results.
        b_fusion: (C,) or None.
        dilations: The dilations of `w1` and `w2`.
        dropout: The dropout probability.
        training: Whether dropout applies.
        causal: Whether a frame reads only itself and earlier frames.
        ahead: Whether a frame reads only itself and later frames.
        activation: What stands in ReLU's place: a name or an `Activation`.
        lengths: (batch,) integers, each video's number of frames. Padding comes out zero.
        mask: (batch, rows, frames). Its first row multiplies the result.

    Returns:
        (batch, C, frames), in the memory layout of `x`.
    """
    checks.check_input(x)
    lengths, mask = checks.checked_lengths(lengths, x), checks.checked_mask(mask, x)
    activation, one_sided = checked_activation(activation), checks.is_one_sided(causal, ahead)
    rate, channels = checks.dropout_rate(dropout, training), x.shape[1]
    if len(dilations) != 2:
        raise ValueError(f"a dual layer has two dilations, not {len(dilations)}")
    sizes = [w1.shape[-1], w2.shape[-1]]
    for size, dilation in zip(sizes, dilations, strict=True):
        checks.check_taps(size, dilation, one_sided)
    parameters = [w1, b1, w2, b2, w_fusion, b_fusion]
    shapes = checks.with_biases(
        [*((channels, channels, size) for size in sizes), (channels, 2 * channels, 1)]
    )
    checks.check_parameters(("w1", "b1", "w2", "b2", "w_fusion", "b_fusion"), parameters, shapes, x)

    merges = sizes == [3, 3] and not one_sided
    if merges and activation.name == "relu":
        layers = Layers(parameters, dilations, DUAL_TAPS, False, True, rate)
        if (y := try_stage(x, layers, lengths, mask)) is not None:
            return y
    branches, fusion = [(w1, b1), (w2, b2)], (w_fusion, b_fusion)
    if merges:
        branch = _as_one_convolution(x, branches, fusion, dilations, lengths)
    else:
        branch = _as_two_convolutions(x, branches, fusion, dilations, causal, ahead, lengths)
    if branch is None:
        form = (dropout_of(rate), lengths, causal, ahead, activation)
        y = reference.dual_residual(x, branches, fusion, dilations, *form)
    elif activation.name == "relu":
        y = dropout_add(branch, x, dropout=rate, training=True, relu=True, lengths=lengths)
    else:
        y = conv_block(
            branch, activation=activation, dropout=rate, training=True, residual=x, lengths=lengths
        )
    return layout.arrange_like(y if mask is None else y * zero_padding(mask, lengths), x)


def _as_one_convolution(
    x: Tensor,
    branches: list[Convolution],
    fusion: Convolution,
    dilations: Sequence[int],
    lengths: Tensor | None,
) -> Tensor | None:
    """The activation's input for two centred kernels of three taps, or None on the reference."""
    narrow, wide = min(dilations), max(dilations)
    taps, spread = (3, 0) if wide == narrow else (DUAL_TAPS, wide - 2 * narrow)
    last = layout.is_channels_last(x)
    trains = library.wants_gradients(*branches[0], *branches[1], *fusion)
    backend = dilated_conv1d.backend_for(x, x.shape[1], taps, last, True, trains, 0.0, lengths)
    if backend == "reference":
        return None
    options = (narrow, spread, False, 0.0, checks.product_dtype(x))
    with torch.autocast(x.device.type, enabled=False):
        weights, bias = _fold(branches, fusion)
        weight = _merge(weights, dilations)
    return dilated_conv1d.run(backend, x, weight, bias, lengths, None, options, last)


def _as_two_convolutions(
    x: Tensor,
    branches: list[Convolution],
    fusion: Convolution,
    dilations: Sequence[int],
    causal: bool,
    ahead: bool,
    lengths: Tensor | None,
) -> Tensor | None:
    """The activation's input for any kernels, or None on the reference."""
    if dispatch.select(x) == "reference":
        return None
    with torch.autocast(x.device.type, enabled=False):
        weights, bias = _fold(branches, fusion)
    dtype = fusion[0].dtype

    def convolve(weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
        left = -Taps.of(weight.shape[2], dilation, causal, ahead=ahead).first
        padding = left, (weight.shape[2] - 1) * dilation - left
        return conv_block(
            x, weight.to(dtype), bias, dilation=dilation, padding=padding, lengths=lengths
        )

    return convolve(weights[0], bias.to(dtype), dilations[0]) + convolve(
        weights[1], None, dilations[1]
    )


def _fold(branches: list[Convolution], fusion: Convolution) -> tuple[list[Tensor], Tensor]:
    """The float32 weights of two convolutions whose sum is the fusion's result, and its bias."""
    halves = fusion[0].float().flatten(1).chunk(2, 1)
    bias = halves[0].new_zeros(len(halves[0])) if fusion[1] is None else fusion[1].float()
    weights = []
    for half, (weight, own_bias) in zip(halves, branches, strict=True):
        weights.append(linear(half, weight.float().flatten(1).T).view(weight.shape))
        if own_bias is not None:
            bias = torch.addmv(bias, half, own_bias.float())
    return weights, bias


def _merge(weights: list[Tensor], dilations: Sequence[int]) -> Tensor:
    """The weight of the one equivalent convolution, its taps sorted by offset."""
    if dilations[0] == dilations[1]:
        return weights[0] + weights[1]
    narrow, wide = (
        w.unbind(2) for w in (weights if dilations[0] < dilations[1] else weights[::-1])
    )
    return torch.stack([wide[0], narrow[0], narrow[1] + wide[1], narrow[2], wide[2]], 2)
