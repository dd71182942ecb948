"""A convolution and its tail. The kernels are those of `dilated_conv1d` and `dropout_add`."""

import math

import torch
from torch import Tensor, nn

from dass_kernels import layout
from dass_kernels.ops import checks, dilated_conv1d, dropout_add, library
from dass_kernels.ops.tail_passes import Tail
from dass_kernels.reference import conv_block as reference
from dass_kernels.reference.activation import Activation, checked_activation
from dass_kernels.reference.conv_block import GATES, NORMS, Norm
from dass_kernels.reference.padding import zero_padding

AnyNorm = Norm | nn.BatchNorm1d | nn.InstanceNorm1d | nn.LayerNorm
_MAX_PADDING = checks.MAX_DILATION * checks.MAX_KERNEL_SIZE
_NORM_TENSORS = Norm._fields[1:5]


def conv_block(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    dilation: int = 1,
    padding: str | tuple[int, int] = "centred",
    padding_mode: str = "zeros",
    norm: AnyNorm | None = None,
    activation: str | Activation | None = None,
    dropout: float = 0.0,
    channel_dropout: bool = False,
    training: bool = False,
    residual: Tensor | None = None,
    post: str | Activation | AnyNorm | None = None,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    channels_last: bool | None = None,
) -> Tensor:
    """post(residual + dropout(activation(norm(conv(x))))) · mask. Every part is optional.

    Args:
        x: (batch, in_channels, frames).
        weight: (out_channels, in_channels, kernel_size), or None for no convolution.
        bias: (out_channels,) or None.
        dilation: The distance between taps, in frames.
        padding: "centred", as torch's "same"; "causal"; or the frames to add, (left, right). A
            negative number crops.
        padding_mode: "zeros", or "replicate" to repeat each video's first and last frames.
        norm: A `Norm`, or an `nn.BatchNorm1d`, `nn.InstanceNorm1d` or `nn.LayerNorm` over the
            channels. A module keeps its own mode, and its statistics move as if it were called.
        activation: A name or an `Activation`. The gates "glu", a·σ(b), and "gated_tanh",
            tanh(a)·σ(b), halve the width: a is the first half of the channels.
        dropout: The dropout probability.
        channel_dropout: Whether dropout takes whole channels of a video.
        training: Whether dropout applies, and a `Norm` is in training.
        residual: A tensor with the result's shape, or None.
        post: An activation that is no gate, or a norm.
        lengths: (batch,) integers, each video's number of frames in `x`. Padding comes out zero.
        mask: (batch, rows, the result's frames). Its first row multiplies the result.
        channels_last: The result's memory layout. None keeps that of `x`.

    Returns:
        (batch, channels, frames + left + right − (kernel_size − 1)·dilation).
    """
    checks.check_input(x)
    lengths = checks.checked_lengths(lengths, x)
    rate = checks.dropout_rate(dropout, training)
    if padding_mode not in ("zeros", "replicate"):
        raise ValueError(f'padding_mode must be "zeros" or "replicate", not {padding_mode!r}')
    last = layout.is_channels_last(x) if channels_last is None else channels_last
    has_tail = rate > 0 or any(u is not None for u in (activation, norm, residual, post, mask))
    if weight is not None:
        # The convolution is fastest channels last, and the tail can turn its result on the way.
        inner, replicate = last or has_tail, padding_mode == "replicate"
        x, lengths = _convolve(x, weight, bias, dilation, padding, replicate, lengths, inner)
        if not has_tail:
            return layout.arrange(x, last)
    elif bias is not None or padding not in ("centred", "causal", (0, 0)):
        raise ValueError("a bias or padding needs a weight")

    videos, channels, frames = x.shape
    activation = None if activation is None else _checked_activation_or_gate(activation)
    if activation is not None and activation.name in GATES:
        if channels % 2:
            raise ValueError(f"{activation.name} needs an even number of channels, not {channels}")
        channels //= 2
    dropout_add.check_residual(residual, (videos, channels, frames), x)
    mask = checks.checked_mask(mask, x)
    if isinstance(post, str | Activation):
        post = checked_activation(post)
    elif post is not None:
        post = _checked_norm("post", post, x, channels, training)
    if norm is not None:
        norm = _checked_norm("norm", norm, x, x.shape[1], training)
    tail = Tail(norm, activation, rate, bool(channel_dropout) and rate > 0, post)
    return dropout_add.run_tail(x, tail, residual, lengths, mask, last)


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int,
    padding: str | tuple[int, int],
    replicate: bool,
    lengths: Tensor | None,
    channels_last: bool,
) -> tuple[Tensor, Tensor | None]:
    """Returns the result and its lengths."""
    dilated_conv1d.check_weights(x, weight, bias)
    outs, _, size = weight.shape
    checks.check_taps(size, dilation, True)
    reach, frames = (size - 1) * dilation, x.shape[2]
    left, right = _checked_padding(padding, reach)
    change = left + right - reach
    if change < 0 and frames + change <= 0:
        raise ValueError(
            f"{frames} frames with padding {(left, right)} are too few for a kernel that spans "
            f"{reach + 1}"
        )
    resized, trains = reference.resized(lengths, change), library.wants_gradients(weight, bias)
    # The kernels keep the number of frames, read zeros outside them, and never shift a 1×1.
    pads_first = (replicate and max(left, right) > 0) or change > 0 or (size == 1 and left != 0)
    if pads_first:
        x = reference.pad(x, left, right, replicate, lengths)
        lengths, left, right = reference.resized(lengths, left + right), 0, 0
    options = (outs, size, channels_last, bias is not None, trains, 0.0, lengths)
    if (backend := dilated_conv1d.backend_for(x, *options)) == "reference":
        y = reference.convolve(x, weight, bias, dilation, (left, right), lengths)
        return y, resized
    taps = (dilation, 0, False, 0.0, checks.product_dtype(x))
    y = dilated_conv1d.run(backend, x, weight, bias, lengths, None, taps, channels_last, left)
    if left + right < reach:
        y = zero_padding(y[:, :, : frames + change], resized)
    return y, resized


def _checked_padding(padding: str | tuple[int, int], reach: int) -> tuple[int, int]:
    if padding == "centred":
        return reach // 2, reach - reach // 2
    if padding == "causal":
        return reach, 0
    if not (
        isinstance(padding, tuple | list)
        and len(padding) == 2
        and all(isinstance(side, int) and abs(side) <= _MAX_PADDING for side in padding)
    ):
        raise ValueError(
            f'padding must be "centred", "causal" or two integers of at most {_MAX_PADDING}, '
            f"not {padding!r}"
        )
    return padding[0], padding[1]


def _checked_activation_or_gate(activation: str | Activation) -> Activation:
    name = activation.name if isinstance(activation, Activation) else activation
    if not (isinstance(name, str) and name in GATES):
        return checked_activation(activation)
    if isinstance(activation, Activation) and activation.slope != 0:
        raise ValueError(f"{name} has no slope, but got {activation.slope}")
    return Activation(name)


def _checked_norm(name: str, given: AnyNorm, x: Tensor, channels: int, training: bool) -> Norm:
    """A `Norm` that knows whether it is in training."""
    norm = given if isinstance(given, Norm) else _norm_of(name, given, channels)
    kind, *_, momentum, eps, own_mode = norm
    if kind not in NORMS:
        raise ValueError(f"the kind of {name} must be one of {', '.join(NORMS)}, not {kind!r}")
    if not isinstance(eps, int | float) or not 0 <= eps < math.inf:
        raise ValueError(f"the eps of {name} must be a number from 0, not {eps!r}")
    if not isinstance(momentum, int | float):
        raise TypeError(f"the momentum of {name} must be a number, not {momentum!r}")
    allowed = {"layer": 2, "max": 0}.get(kind, 4)
    for index, (field, tensor) in enumerate(zip(_NORM_TENSORS, norm[1:5], strict=True)):
        if tensor is not None:
            if index >= allowed:
                raise ValueError(f"a {kind} norm has no {field}")
            _check_norm_tensor(name, field, tensor, x, channels)
    if (norm.running_mean is None) != (norm.running_var is None):
        raise ValueError(f"{name} needs both running_mean and running_var, or neither")
    if own_mode is None:
        norm = Norm(*norm[:-1], training)
    values = x.shape[2] * (x.shape[0] if kind == "batch" else 1)
    if values == 1 and allowed == 4 and norm.measures:
        what = "value per channel" if kind == "batch" else "spatial element"
        raise ValueError(
            f"Expected more than 1 {what} when training, got input size "
            f"{(x.shape[0], channels, x.shape[2])}"
        )
    if not (isinstance(given, nn.BatchNorm1d) and given.training and given.track_running_stats):
        return norm
    if (count := given.num_batches_tracked) is not None:
        count.add_(1)
        if given.momentum is None:
            norm = Norm(*norm[:5], 1 / float(count), *norm[6:])
    return norm


def _check_norm_tensor(name: str, field: str, tensor: Tensor, x: Tensor, channels: int) -> None:
    if tensor.shape != (channels,):
        raise ValueError(
            f"the {field} of {name} must have shape ({channels},), not {tuple(tensor.shape)}"
        )
    if tensor.device != x.device:
        raise ValueError(f"the {field} of {name} is on {tensor.device} but x is on {x.device}")
    # As in torch, a norm in half precision may keep float32 parameters.
    if tensor.dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32)):
        raise TypeError(f"the {field} of {name} is {tensor.dtype} but its input is {x.dtype}")
    if field.startswith("running") and tensor.requires_grad:
        raise ValueError(f"the {field} of {name} gets no gradient, so it must not require one")


def _norm_of(name: str, module: nn.Module, channels: int) -> Norm:
    """What calling the module would compute."""
    if isinstance(module, nn.LayerNorm):
        if module.normalized_shape != (channels,):
            raise ValueError(
                f"{name} must normalise {channels} channels, not {module.normalized_shape}"
            )
        return Norm("layer", module.weight, module.bias, eps=module.eps)
    if not isinstance(module, nn.BatchNorm1d | nn.InstanceNorm1d):
        raise TypeError(
            f"{name} must be a Norm, a BatchNorm1d, an InstanceNorm1d or a LayerNorm, "
            f"not {module!r}"
        )
    running, training = (module.running_mean, module.running_var), module.training
    if isinstance(module, nn.InstanceNorm1d):
        kind, training = "instance", training or not module.track_running_stats
    else:
        kind = "batch"
        if training and not module.track_running_stats:
            running = None, None
    momentum = module.momentum or 0.0
    return Norm(kind, module.weight, module.bias, *running, momentum, module.eps, training)
