"""A layer's tail: all that follows its convolution. `dropout_add` is its plain form.

The dispatcher knows a plain tail as "dropout_add", which all backends have, and any other as
"conv_block".
"""

import torch
from torch import Tensor

from dass_kernels import dispatch, layout
from dass_kernels.gpu import first_use
from dass_kernels.gpu.variant import Variant
from dass_kernels.ops import checks, library
from dass_kernels.ops.tail_passes import Tail, run_fused
from dass_kernels.reference import conv_block as reference
from dass_kernels.reference.activation import NAMES, RELU, Activation, checked_activation
from dass_kernels.reference.conv_block import GATES, NORMS, Norm
from dass_kernels.reference.dropout import dropout_of
from dass_kernels.reference.dropout_add import dropout_add as plain_reference


def dropout_add(
    x: Tensor,
    residual: Tensor | None = None,
    *,
    dropout: float = 0.0,
    training: bool = False,
    relu: bool = False,
    lengths: Tensor | None = None,
) -> Tensor:
    """residual + dropout(x), in one pass that stores no dropout mask.

    Args:
        x: (batch, channels, frames).
        residual: A tensor with the shape of `x`, or None to add nothing.
        dropout: The dropout probability.
        training: Whether dropout applies.
        relu: Whether to apply a ReLU to `x` first.
        lengths: (batch,) integers, each video's number of frames. Padding comes out zero.

    Returns:
        (batch, channels, frames), in the memory layout of `x`.
    """
    checks.check_input(x)
    lengths = checks.checked_lengths(lengths, x)
    tail = Tail(None, RELU if relu else None, checks.dropout_rate(dropout, training), False, None)
    check_residual(residual, x.shape, x)
    if residual is not None and residual.dtype != x.dtype:
        x = x.to(torch.promote_types(x.dtype, residual.dtype))
    return run_tail(x, tail, residual, lengths, None, layout.is_channels_last(x))


def check_residual(residual: Tensor | None, shape: tuple[int, ...], x: Tensor) -> None:
    if residual is not None and (residual.shape != shape or residual.device != x.device):
        raise ValueError(
            f"residual must have shape {tuple(shape)} on {x.device}, "
            f"not {tuple(residual.shape)} on {residual.device}"
        )


def run_tail(
    x: Tensor,
    tail: Tail,
    residual: Tensor | None,
    lengths: Tensor | None,
    mask: Tensor | None,
    channels_last: bool,
) -> Tensor:
    """Chooses a backend for a tail whose arguments are already checked, and runs it."""
    plain, dtype = tail.is_plain and mask is None, x.dtype
    if not plain and _widens_layer_norm(x, tail):
        dtype = torch.promote_types(dtype, torch.float32)
    for other in (residual, mask):
        if other is not None and other.dtype != dtype:
            dtype = torch.promote_types(dtype, other.dtype)
    if residual is not None and residual.dtype != dtype:
        residual = residual.to(dtype)
    op = "dropout_add" if plain and dtype == x.dtype else "conv_block"

    def describe() -> Variant:
        lasts = [channels_last, residual is not None and layout.is_channels_last(residual)]
        parts = {
            **_names_of(tail.norm, ""),
            **_names_of(tail.activation, ""),
            **_names_of(tail.post, "post_"),
            "residual": residual is not None,
            "dropout": tail.rate > 0,
            "channel_dropout": tail.channel_dropout,
            "lengths": lengths is not None,
            "mask": mask is not None,
            "widened": dtype != x.dtype,
            "gradients": library.wants_gradients(x, residual, *tail.parameters),
        }
        return Variant.of(op, x, None, (), lasts, 1, 1, None, **parts)

    # The kernels keep no more digits than float32 has.
    chooser = x.new_empty(0, dtype=dtype) if dtype == torch.float64 != x.dtype else x
    backend = dispatch.select(chooser, op, describe)
    seed = library.draw_seed(backend, x, tail.rate)
    return _run(backend, x, tail, residual, lengths, mask, seed, dtype, channels_last)


def _widens_layer_norm(x: Tensor, tail: Tail) -> bool:
    """Under autocast, torch's layer norm gives float32, except on the CPU."""
    has_one = any(isinstance(u, Norm) and u.kind == "layer" for u in (tail.norm, tail.post))
    return has_one and x.is_cuda and torch.is_autocast_enabled("cuda")


def _run(
    backend: str,
    x: Tensor,
    tail: Tail,
    residual: Tensor | None,
    lengths: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    dtype: torch.dtype,
    channels_last: bool,
) -> Tensor:
    norm, activation, rate, channel_dropout, post = tail
    if backend == "reference":
        drop = (reference.channel_dropout_of if channel_dropout else dropout_of)(rate, seed)
        if tail.is_plain and mask is None:
            y = plain_reference(x, residual, activation is not None, drop, lengths)
        else:
            y = reference.tail(x, norm, activation, drop, residual, post, lengths, mask)
        return layout.arrange(y, channels_last)
    return run_fused(backend, x, tail, residual, lengths, mask, seed, dtype, channels_last)


def _names_of(part: Norm | Activation | None, prefix: str) -> dict[str, bool]:
    """A part's entries in `Variant.has`."""
    if not isinstance(part, Norm):
        return {} if part is None else {prefix + part.name: True}
    return {
        f"{prefix}{part.kind}_norm": True,
        f"{prefix}weight": part.weight is not None,
        f"{prefix}bias": part.bias is not None,
        f"{prefix}running": not part.measures,
    }


def _sample_norm(sample: first_use.Sample, prefix: str, channels: int) -> Norm | None:
    def values(name: str, middle: float) -> Tensor | None:
        if not sample.has(prefix + name):
            return None
        grad = name != "running" and sample.has("gradients")
        return sample.place(middle + sample.integers(channels) / 4, grad=grad)

    for kind in NORMS:
        if sample.has(f"{prefix}{kind}_norm"):
            running = values("running", 0.125), values("running", 1)
            return Norm(kind, values("weight", 1), values("bias", 0.3), *running, eps=0.4)
    return None


def _sample_activation(sample: first_use.Sample, prefix: str) -> Activation | None:
    for name in (*NAMES, *GATES):
        if sample.has(prefix + name):
            return Activation(name) if name in GATES else checked_activation(name)
    return None


@first_use.trial("conv_block")
@first_use.trial("dropout_add")
def _trial(backend: str, sample: first_use.Sample) -> Tensor:
    variant, activation = sample.variant, _sample_activation(sample, "")
    channels, dtype = variant.widths[0], torch.float32 if sample.has("widened") else variant.stored
    width = channels // 2 if activation is not None and activation.name in GATES else channels
    # No mean equals one of two values, so rounding cannot flip the sign of a ReLU's input.
    values = 1.5 * sample.integers(sample.videos, channels, sample.frames).abs() - 0.625
    values[:, -1] = 0.25 - values[:, 0]  # so that each frame has both
    x, residual = sample.input(values=values), None
    if sample.has("residual"):
        values = 0.71875 * sample.integers(sample.videos, width, sample.frames)
        residual = sample.input(order=2, values=values)
        residual = residual if sample.is_reference else residual.to(dtype)
    post = _sample_norm(sample, "post_", width) or _sample_activation(sample, "post_")
    dropout = sample.rate, sample.has("channel_dropout")
    tail = Tail(_sample_norm(sample, "", channels), activation, *dropout, post)
    rest = (sample.lengths, sample.mask(), sample.seeds(), dtype, variant.layouts[1] == "last")
    return _run(backend, x, tail, residual, *rest)
