"""The functions that a rewritten graph calls. Each keeps the replaced ops' dtype and layout."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dass_kernels import layout
from dass_kernels.ops import checks
from dass_kernels.ops.dilated_conv1d import dilated_conv1d, projection
from dass_kernels.ops.dilated_stack import dilated_stack
from dass_kernels.ops.dropout_add import dropout_add
from dass_kernels.ops.dual_residual import dual_residual
from dass_kernels.ops.window_attention import Blocks, window_attention

# A number, or the host's module, whose rate and mode may change between calls.
Rate = float | nn.Dropout


class LayerEnding(NamedTuple):
    """How the host writes a layer's sum and mask, which decides the result's layout and dtype.

    A sum or product takes its first operand's layout. In place, it also takes that operand's dtype.
    """

    input_first: bool
    sum_in_place: bool
    mask_in_place: bool


def _rate(rate: Rate) -> float:
    if isinstance(rate, nn.Dropout):
        return rate.p if rate.training else 0.0
    return rate


def residual_layers(
    x: Tensor,
    layers: list[Any],
    dilations: list[int],
    rates: list[Rate],
    causal: bool,
    mask: Tensor | None,
    ending: LayerEnding,
) -> Tensor:
    is_frame_mask = mask is None or _is_frame_mask(mask, x)
    now = [_rate(rate) for rate in rates]
    start = 0
    for end in range(1, len(layers) + 1):
        if end == len(layers) or now[end] != now[start] or not is_frame_mask:
            y = dilated_stack(
                x,
                layers[start:end],
                dilations[start:end],
                dropout=now[start],
                training=True,
                causal=causal,
                mask=mask if is_frame_mask else None,
            )
            y = y if is_frame_mask or mask is None else y * mask
            x, start = _match_host(y, x, mask, ending), end
    return x


def _is_frame_mask(mask: Tensor, x: Tensor) -> bool:
    return mask.shape == (x.shape[0], 1, x.shape[2]) and not mask.requires_grad


def dual_layer(
    x: Tensor,
    parameters: Any,
    dilations: list[int],
    rate: Rate,
    causal: bool,
    mask: Tensor | None,
    ending: LayerEnding,
) -> Tensor:
    w1, b1, w2, b2, weight, bias = parameters
    options: dict[str, Any] = {"dropout": _rate(rate), "training": True}
    if not causal and w1.shape[2] == w2.shape[2] == 3:
        y = dual_residual(x, w1, b1, w2, b2, weight, bias, dilations, **options)
    else:
        # These taps do not fold into one convolution.
        first = dilated_conv1d(x, w1, b1, dilations[0], causal=causal)
        second = dilated_conv1d(x, w2, b2, dilations[1], causal=causal)
        branch = projection(torch.cat([first, second], 1), weight, bias)
        y = layout.arrange_like(dropout_add(branch, x, relu=True, **options), x)
    return _match_host(y if mask is None else y * mask, x, mask, ending)


def _match_host(y: Tensor, x: Tensor, mask: Tensor | None, ending: LayerEnding) -> Tensor:
    dtype = checks.product_dtype(x)
    if not ending.sum_in_place:
        dtype = torch.promote_types(dtype, x.dtype)
    if mask is not None and not ending.mask_in_place:
        dtype = torch.promote_types(dtype, mask.dtype)
    return y.to(dtype) if ending.input_first else y.to(dtype).contiguous()


def block_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, block: int, blocks: Blocks
) -> Tensor:
    if mask is not None and mask.dim() == 2:
        mask = mask[:, None]
    return window_attention(q, k, v, block, blocks=blocks, mask=mask).relu()


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, rate: Rate
) -> Tensor:
    """`rate` is the dropout on the input, which only a 1×1 can have."""
    if weight.shape[2] == 1:
        return projection(x, weight, bias, dropout=_rate(rate), training=True).contiguous()
    return dilated_conv1d(x, weight, bias, dilation).contiguous()


def dropout(x: Tensor, rate: Rate) -> Tensor:
    return x if _rate(rate) == 0 else dropout_add(x, dropout=_rate(rate), training=True)


def dropout_sum(x: Tensor, rate: Rate, other: Tensor, other_first: bool) -> Tensor:
    if _rate(rate) == 0 or other.shape != x.shape:
        return other + dropout(x, rate) if other_first else dropout(x, rate) + other
    y = dropout_add(x, other, dropout=_rate(rate), training=True)
    return layout.arrange_like(y, other) if other_first else y
