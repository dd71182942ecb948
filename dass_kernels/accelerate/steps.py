"""The functions that a rewritten graph calls. Each keeps the replaced ops' dtype and layout."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from dass_kernels import dispatch, layout
from dass_kernels.gpu.arguments import TILE
from dass_kernels.ops import checks
from dass_kernels.ops.attention_residual import attention_layers
from dass_kernels.ops.conv_block import conv_block
from dass_kernels.ops.dilated_conv1d import projection
from dass_kernels.ops.dilated_stack import dilated_stack
from dass_kernels.ops.dual_residual import dual_residual
from dass_kernels.ops.stage import DUAL_TAPS, Layers, try_stage
from dass_kernels.ops.window_attention import Blocks, window_attention
from dass_kernels.reference.activation import RELU, Activation

# A number, or the host's module, whose rate and mode may change between calls.
Rate = float | nn.Dropout | nn.Dropout1d | nn.Dropout2d
Direction = Literal["centred", "causal", "ahead"]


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
    direction: Direction
    activation: Activation
    ending: LayerEnding
    attention: tuple[Blocks, float] | None  # ASFormer's window mask and alpha


class BlockForm(NamedTuple):
    """What is fixed about a block."""

    dilation: int
    padding: tuple[int, int]
    padding_mode: Any
    activation: Activation | str | None
    drops_channels: bool
    post: Activation | None
    sum_in_place: bool


def _rate(rate: Rate) -> float:
    if isinstance(rate, nn.Module):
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
    channels_last: bool | None,
) -> Tensor:
    """A run of layers, between an optional 1×1 with dropout on its input and an optional 1×1."""
    now = [_rate(rate) for rate in rates]
    layers = _as_one_op(x, parameters, now, mask, form) if classifier is not None else None
    if entry is not None:
        weight, bias, rate = entry
        if layers is not None and x.shape[1] <= TILE and _rate(rate) == 0:
            ends: Any = {"classifier": classifier, "channels_last": channels_last}
            if (y := try_stage(x, layers, None, mask, entry=(weight, bias), **ends)) is not None:
                return y
        # The fused layers are fastest channels last.
        x = projection(x, weight, bias, dropout=_rate(rate), training=True, channels_last=True)
    if layers is not None:
        y = try_stage(x, layers, None, mask, classifier=classifier, channels_last=channels_last)
        if y is not None:
            return y
    x = _layers(x, parameters, now, mask, memory, form)
    if classifier is not None:
        return projection(x, *classifier, channels_last=channels_last)
    return x if channels_last is None else layout.arrange(x, channels_last)


def _as_one_op(
    x: Tensor, parameters: Sequence[Any], rates: list[float], mask: Tensor | None, form: Form
) -> Layers | None:
    """The layers as the GPU's narrow stage takes them, if it can."""
    is_dual = len(form.kernel_sizes) == 2
    if (
        not dispatch.is_for_gpu(x)
        or form.attention is not None
        or (is_dual and not _folds(form))
        or form.activation != RELU
        or form.direction == "ahead"
        or min(rates) != max(rates)
        or not _is_frame_mask(mask, x)
    ):
        return None
    taps = DUAL_TAPS if is_dual else form.kernel_sizes[0]
    return Layers(parameters, form.dilations, taps, form.direction == "causal", is_dual, rates[0])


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
    options |= {"activation": form.activation, "mask": mask}
    options |= {"causal": form.direction == "causal", "ahead": form.direction == "ahead"}
    if len(form.kernel_sizes) == 1:
        return dilated_stack(x, layers, dilations, **options)
    if _folds(form) and form.activation == RELU:
        flat = [parameter for layer in layers for parameter in layer]
        duals = Layers(flat, dilations, DUAL_TAPS, False, True, rate)
        if (y := try_stage(x, duals, None, mask)) is not None:
            return y
    for n, (w1, b1, w2, b2, weight, bias) in enumerate(layers):
        y = dual_residual(x, w1, b1, w2, b2, weight, bias, dilations[2 * n : 2 * n + 2], **options)
        x = _in_hosts_dtype(y, x, mask, form.ending)
    return x


def _folds(form: Form) -> bool:
    """Whether a dual layer's taps fold into one convolution."""
    return form.kernel_sizes == (3, 3) and form.direction == "centred"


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
    x: Tensor, weight: Tensor, bias: Tensor | None, rate: Rate, channels_last: bool = False
) -> Tensor:
    """A 1×1, with dropout on its input."""
    options: Any = {"dropout": _rate(rate), "training": True, "channels_last": channels_last}
    return projection(x, weight, bias, **options)


def block(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Any,
    rate: Rate,
    residual: Tensor | None,
    post_norm: Any,
    mask: Tensor | None,
    form: BlockForm,
    channels_last: bool | None,
) -> Tensor:
    start: dict[str, Any] = {"norm": norm, "activation": form.activation, "dropout": _rate(rate)}
    start |= {"channel_dropout": form.drops_channels, "training": True}
    videos, channels, frames = x.shape
    if weight is not None:
        start |= {"dilation": form.dilation, "padding": form.padding}
        start["padding_mode"] = form.padding_mode
        channels = weight.shape[0]
        frames += form.padding[0] + form.padding[1] - (weight.shape[2] - 1) * form.dilation
    channels //= 2 if form.activation in ("glu", "gated_tanh") else 1
    end: dict[str, Any] = {"channels_last": channels_last, "post": form.post}
    end |= {} if post_norm is None else {"post": post_norm}
    is_frame_mask = mask is None or (mask.shape == (videos, 1, frames) and not mask.requires_grad)
    end["mask"] = mask if is_frame_mask else None
    if residual is None or (
        residual.shape == (videos, channels, frames)
        and not (form.sum_in_place and residual.dtype != checks.product_dtype(x))
    ):
        y = conv_block(x, weight, bias, residual=residual, **start, **end)
    else:
        # The sum broadcasts, or keeps the branch's dtype.
        y = conv_block(x, weight, bias, **start)
        y = conv_block(
            (y + residual).to(y.dtype) if form.sum_in_place else y + residual, training=True, **end
        )
    return y if mask is None or is_frame_mask else y * mask
