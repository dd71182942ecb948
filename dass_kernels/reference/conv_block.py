"""post(residual + dropout(activation(norm(conv(x))))) · mask, in plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dass_kernels.reference.activation import Activation, activate
from dass_kernels.reference.dropout import Drop, dropout_of
from dass_kernels.reference.padding import frame_counts, real_frames, zero_padding

NORMS = ("batch", "instance", "layer", "max")
# A gate is activation(first half of the channels) · σ(second half). These are the activations.
GATES = {"glu": None, "gated_tanh": Activation("tanh")}


class Norm(NamedTuple):
    """A normalisation in `conv_block`.

    Attributes:
        kind: "batch" or "instance", as in torch; "layer", over each frame's channels; or "max",
            which divides each frame by its largest channel plus `eps`.
        weight: (channels,) or None.
        bias: (channels,) or None.
        running_mean: (channels,) or None. Batch and instance norm update it in training, and use
            it otherwise.
        running_var: Likewise.
        momentum: The weight of a new value in the running statistics.
        eps: Added to the variance, or to the largest channel.
        training: Whether this norm is in training. None follows the call.
    """

    kind: str
    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    momentum: float = 0.1
    eps: float = 1e-5
    training: bool | None = None

    @property
    def measures(self) -> bool:
        """Whether the statistics come from the input."""
        return bool(self.training) or self.running_mean is None


def resized(lengths: Tensor | None, change: int) -> Tensor | None:
    """The lengths after a convolution that adds `change` frames. An empty video stays empty."""
    if lengths is None or change == 0:
        return lengths
    return torch.where(lengths > 0, (lengths + change).clamp(min=0), 0)


def pad(x: Tensor, left: int, right: int, replicate: bool, lengths: Tensor | None) -> Tensor:
    """Pads each video from its own last frame on. A negative amount crops."""
    frames, before, after = x.shape[2], max(left, 0), max(right, 0)
    if not replicate or frames == 0:
        longer = F.pad(zero_padding(x, lengths), (before, after))
    else:
        last = x[:, :, -1:]
        if lengths is not None:
            ends = (lengths.clamp(1, frames) - 1)[:, None, None].expand_as(last)
            last = zero_padding(x.gather(2, ends), lengths)
            x = torch.where(real_frames(lengths, frames), x, last)
        longer = torch.cat([x[:, :, :1].expand(-1, -1, before), x, last.expand(-1, -1, after)], 2)
    return longer if min(left, right) >= 0 else F.pad(longer, (left - before, right - after))


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int,
    padding: tuple[int, int],
    lengths: Tensor | None,
) -> Tensor:
    """Pads with zeros. For replication, `pad` comes first."""
    left, right = padding
    change = left + right - (weight.shape[2] - 1) * dilation
    if x.shape[2] + change == 0:
        # torch refuses a result without frames.
        longer = (left, right + 1)
        return convolve(x, weight, bias, dilation, longer, lengths)[:, :, :0]
    if left == right >= 0 and x.shape[2] > 0:
        y = F.conv1d(zero_padding(x, lengths), weight, bias, padding=left, dilation=dilation)
    else:
        y = F.conv1d(pad(x, left, right, False, lengths), weight, bias, dilation=dilation)
    return zero_padding(y, resized(lengths, change))


def normalise(x: Tensor, norm: Norm, lengths: Tensor | None) -> Tensor:
    """The padding of `x` must be zero."""
    kind, weight, bias, running_mean, running_var, momentum, eps, _ = norm
    if kind == "max":
        return x / (x.max(1, keepdim=True).values + eps)
    if kind == "layer":
        return F.layer_norm(x.transpose(1, 2), x.shape[1:2], weight, bias, eps).transpose(1, 2)
    if x.numel() > 0 and (lengths is None or not norm.measures):
        function: Callable[..., Tensor] = F.batch_norm if kind == "batch" else F.instance_norm
        return function(x, running_mean, running_var, weight, bias, norm.measures, momentum, eps)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    axes, counts = [2], frame_counts(x, lengths)[:, None, None]
    if kind == "batch":
        axes, counts = [0, 2], counts.sum(0, keepdim=True)
    mean = wide.sum(axes, keepdim=True) / counts.clamp(min=1)
    centred = zero_padding(wide - mean, lengths)
    variance = centred.square().sum(axes, keepdim=True) / counts.clamp(min=1)
    if running_mean is not None and running_var is not None and norm.measures:
        unbiased = variance * counts / (counts - 1).clamp(min=1)
        update(running_mean, mean[:, :, 0], counts[:, 0] > 0, momentum)
        update(running_var, unbiased[:, :, 0], counts[:, 0] > 0, momentum)
    y = centred * (variance + eps).rsqrt()
    y = y if weight is None else y * weight[:, None]
    return (y if bias is None else y + bias[:, None]).to(x.dtype)


def unversioned(running: Tensor) -> Tensor:
    """torch's norms save their statistics for backward, so an update must not count as a change."""
    return running if torch.compiler.is_compiling() else running.data


def update(running: Tensor, values: Tensor, counted: Tensor, momentum: float) -> None:
    """Moves a running statistic towards the mean of the rows of `values` that are `counted`."""
    gaps = (values.detach() - running) * counted
    unversioned(running).add_(gaps.sum(0) / counted.sum().clamp(min=1), alpha=momentum)


def activate_or_gate(x: Tensor, activation: Activation | None) -> Tensor:
    if activation is None:
        return x
    if activation.name not in GATES:
        return activate(x, activation)
    values, gates = x.chunk(2, 1)
    return activate_or_gate(values, GATES[activation.name]) * gates.sigmoid()


def channel_dropout_of(rate: float, seed: Tensor | None = None) -> Drop:
    """Like `dropout_of`, for whole channels. The fused backends use the mask of frame 0."""
    if seed is None:
        return lambda x, offset: F.dropout1d(x, rate)
    return lambda x, offset: x * dropout_of(rate, seed)(x.new_ones(*x.shape[:2], 1), offset)


def tail(
    x: Tensor,
    norm: Norm | None,
    activation: Activation | None,
    drop: Drop,
    residual: Tensor | None,
    post: Norm | Activation | None,
    lengths: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    """All that follows the convolution."""
    x = zero_padding(x, lengths)
    if norm is not None:
        x = normalise(x, norm, lengths)
    y = drop(activate_or_gate(x, activation), 0)
    if residual is not None:
        y = zero_padding(residual, lengths) + y
    if isinstance(post, Norm):
        y = normalise(zero_padding(y, lengths), post, lengths)
    else:
        y = activate_or_gate(y, post)
    return zero_padding(y if mask is None else y * zero_padding(mask, lengths), lengths)
