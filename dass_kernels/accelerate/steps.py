"""The functions that a rewritten graph calls. Each keeps the replaced ops' dtype and layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dass_kernels import dispatch, layout
from dass_kernels.gpu.arguments import TILE
from dass_kernels.ops import checks
from dass_kernels.ops.attention_residual import attention_layers
from dass_kernels.ops.dilated_conv1d import dilated_conv1d, projection
from dass_kernels.ops.dilated_stack import dilated_stack
from dass_kernels.ops.dropout_add import dropout_add
from dass_kernels.ops.dual_residual import dual_residual
from dass_kernels.ops.stage import DUAL_TAPS, Layers, try_stage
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


class Form(NamedTuple):
    """What is fixed about a run of layers."""

    dilations: tuple[int, ...]  # two for each dual layer
    kernel_sizes: tuple[int, ...]  # of one layer's dilated convolutions
    causal: bool
    ending: LayerEnding
    attention: tuple[Blocks, float] | None  # ASFormer's window mask and alpha


def _rate(rate: Rate) -> float:
    if isinstance(rate, nn.Dropout):
        return rate.p if rate.training else 0.0
    return rate


def stage(
    x: Tensor,
    entry: tuple[Tensor, Tensor | None, Rate] | None,
    parameters: Sequence[Any],
    classifier: tuple[Tensor, Tensor | None] | None,
    rates: Sequence[Rate],
    mask: Tensor | None,
    memory: Tensor | None,
    form: Form,
) -> Tensor:
    """A run of layers, between an optional 1×1 with dropout on its input and an optional 1×1."""
    now = [_rate(rate) for rate in rates]
    layers = _as_one_op(x, parameters, now, mask, form) if classifier is not None else None
    if entry is not None:
        weight, bias, rate = entry
        if layers is not None and x.shape[1] <= TILE and _rate(rate) == 0:
            ends: Any = {"entry": (weight, bias), "classifier": classifier}
            if (y := try_stage(x, layers, None, mask, **ends, channels_last=False)) is not None:
                return y
        # The fused layers are fastest channels last.
        x = projection(x, weight, bias, dropout=_rate(rate), training=True, channels_last=True)
    if layers is not None:
        y = try_stage(x, layers, None, mask, classifier=classifier, channels_last=False)
        if y is not None:
            return y
    x = _layers(x, parameters, now, mask, memory, form)
    if classifier is not None:
        return projection(x, *classifier, channels_last=False)
    return x if entry is None and form.ending.input_first else x.contiguous()


def _as_one_op(
    x: Tensor, parameters: Sequence[Any], rates: list[float], mask: Tensor | None, form: Form
) -> Layers | None:
    """The layers as the GPU's narrow stage takes them, if it can."""
    is_dual = len(form.kernel_sizes) == 2
    if (
        not dispatch.is_for_gpu(x)
        or form.attention is not None
        or (is_dual and not _folds(form))
        or min(rates) != max(rates)
        or not _is_frame_mask(mask, x)
    ):
        return None
    taps = DUAL_TAPS if is_dual else form.kernel_sizes[0]
    return Layers(parameters, form.dilations, taps, form.causal, is_dual, rates[0])


def _layers(
    x: Tensor,
    parameters: Sequence[Any],
    rates: list[float],
    mask: Tensor | None,
    memory: Tensor | None,
    form: Form,
) -> Tensor:
    """Runs each stretch of layers with one dropout rate as one op."""
    depth, is_frame_mask = len(rates), _is_frame_mask(mask, x)
    count, dilations = len(parameters) // depth, len(form.dilations) // depth
    start = 0
    for end in range(1, depth + 1):
        if end == depth or rates[end] != rates[start] or not is_frame_mask:
            y = _equal_layers(
                x,
                [parameters[n * count : (n + 1) * count] for n in range(start, end)],
                form.dilations[start * dilations : end * dilations],
                rates[start],
                mask if is_frame_mask else None,
                memory,
                form,
            )
            y = y if is_frame_mask or mask is None else y * mask
            x, start = _in_hosts_dtype(y, x, mask, form.ending), end
    return x


def _equal_layers(
    x: Tensor,
    layers: list[Any],
    dilations: Sequence[int],
    rate: float,
    mask: Tensor | None,
    memory: Tensor | None,
    form: Form,
) -> Tensor:
    options: dict[str, Any] = {"dropout": rate, "training": True}
    if form.attention is not None:
        blocks, alpha = form.attention
        pairs = [list(zip(layer[::2], layer[1::2], strict=True)) for layer in layers]
        return attention_layers(
            x, pairs, dilations, memory=memory, alpha=alpha, blocks=blocks, mask=mask, **options
        )
    if len(form.kernel_sizes) == 1:
        return dilated_stack(x, layers, dilations, causal=form.causal, mask=mask, **options)
    if _folds(form):
        flat = [parameter for layer in layers for parameter in layer]
        duals = Layers(flat, dilations, DUAL_TAPS, False, True, rate)
        if (y := try_stage(x, duals, None, mask)) is not None:
            return y
    for n, (w1, b1, w2, b2, weight, bias) in enumerate(layers):
        own = dilations[2 * n : 2 * n + 2]
        if _folds(form):
            y = dual_residual(x, w1, b1, w2, b2, weight, bias, own, **options)
        else:
            first = dilated_conv1d(x, w1, b1, own[0], causal=form.causal)
            second = dilated_conv1d(x, w2, b2, own[1], causal=form.causal)
            branch = projection(torch.cat([first, second], 1), weight, bias)
            y = layout.arrange_like(dropout_add(branch, x, relu=True, **options), x)
        x = _in_hosts_dtype(y if mask is None else y * mask, x, mask, form.ending)
    return x


def _folds(form: Form) -> bool:
    """Whether a dual layer's taps fold into one convolution."""
    return form.kernel_sizes == (3, 3) and not form.causal


def _is_frame_mask(mask: Tensor | None, x: Tensor) -> bool:
    return mask is None or (mask.shape == (x.shape[0], 1, x.shape[2]) and not mask.requires_grad)


def _in_hosts_dtype(y: Tensor, x: Tensor, mask: Tensor | None, ending: LayerEnding) -> Tensor:
    dtype = checks.product_dtype(x)
    if not ending.sum_in_place:
        dtype = torch.promote_types(dtype, x.dtype)
    if mask is not None and not ending.mask_in_place:
        dtype = torch.promote_types(dtype, mask.dtype)
    return y if y.dtype == dtype else y.to(dtype)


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
