"""The convolutional stage, with the changes that DASS makes to a network's first one."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import dass_kernels as dk
from dass.errors import DassError
from dass.models.chunks import FrameSource, convolve, on_disk, reach, sweep, with_halos
from dass_kernels import dispatch, layout
from dass_kernels.nn import (
    DilatedConv1d,
    DualDilatedLayer,
    Projection,
    SelfLocalAttention,
    SingleStageTCN,
)
from dass_kernels.nn.children import call
from dass_kernels.ops.dilated_conv1d import inner_layout
from dass_kernels.ops.ltam import Scale, score_factor
from dass_kernels.ops.stage import DUAL_TAPS, Layers, LocalAttention, try_stage
from dass_kernels.reference.activation import RELU
from dass_kernels.reference.ltam import Spectrum
from dass_kernels.reference.padding import zero_padding
from dass_kernels.torch_internals import bare_weights, has_global_hooks, is_plain, is_transformed

ATTENTIONS = ("none", "local", "global", "both")
# The published model uses this scale at any width.
_GLOBAL_SCALE = 1 / 64
# GTAM's time grows with the square of the length, and is about a minute on one core at this one.
MAX_GTAM_FRAMES = 200_000
# The options for what DASS changes in a first stage, all turned off.
PLAIN_FIRST_STAGE = {
    "first_dilation": 1,
    "input_dropout": 0.0,
    "attention": "none",
    "window": 151,
    "scale": "mean",
}
_MAX_KEPT_FRAMES = 2**16


class DualLayers(nn.ModuleList):
    def as_one_op(self) -> Layers | None:
        """The layers as one fused op takes them, or None if that would skip a hook or rate."""
        layers: list[Any] = list(self)
        weights: Any = [u.weights() if is_plain(u, DualDilatedLayer) else None for u in layers]
        if any(own is None for own in weights) or not is_plain(self, DualLayers):
            return None
        if any(layer.activation not in ("relu", RELU) for layer in layers):
            return None
        rates = [layer.dropout.p if layer.dropout.training else 0.0 for layer in layers]
        if min(rates) != max(rates):
            return None
        parameters = [parameter for own in weights for parameter in own]
        dilations = [p.dilation[0] for u in layers for p in (u.conv_dilated_1, u.conv_dilated_2)]
        return Layers(parameters, dilations, DUAL_TAPS, False, True, rates[0])

    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        layers = self.as_one_op() if dispatch.is_for_gpu(x) else None
        if layers is not None and (y := try_stage(x, layers, lengths)) is not None:
            return y
        for layer in self:
            x = call(layer, x, lengths)
        return x


class FirstStage(SingleStageTCN):
    """A network's first stage, with optional local (LTAM) and global (GTAM) attention.

    With h = conv_in(x), z = layers(h) and PE(v) = dropout(v + positions), conv_out reads z,
    plus LTAM(z + PE(h)) under local attention,
    plus GTAM, the self-attention of conv_in(x + PE(x)), under global attention.
    """

    def __init__(
        self,
        in_channels: int,
        n_features: int,
        n_classes: int,
        n_layers: int,
        *,
        dual: bool = False,
        attention: str = "none",
        window: int = 151,
        scale: Scale = None,
        dropout: float = 0.5,
        **options: Any,
    ) -> None:
        super().__init__(in_channels, n_features, n_classes, n_layers, dropout=dropout, **options)
        if attention not in ATTENTIONS:
            raise ValueError(f"attention must be one of {', '.join(ATTENTIONS)}, not {attention!r}")
        if dual:
            rising = [2**layer for layer in range(n_layers)][-len(self.layers) :]
            self.layers: Any = DualLayers(
                DualDilatedLayer(rising[-1] // dilation, dilation, n_features, dropout=dropout)
                for dilation in rising
            )
        self.position_dropout = dropout
        self.attends_globally = attention in ("global", "both")
        self.attention = None
        if attention in ("local", "both"):
            self.attention = SelfLocalAttention(n_features, window, scale=scale)

    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:  # type: ignore[override]
        is_hooked = self.attention is not None and not is_plain(self.attention, SelfLocalAttention)
        if self.attends_globally or is_hooked or not dispatch.is_for_gpu(x):
            return self.classify(self.features(x, lengths), x, lengths)
        projected = call(self.conv_in, x, lengths, channels_last=inner_layout(x))
        attention = None
        if self.attention is not None:
            rate = self.position_dropout if self.training else 0.0
            window, scale = self.attention.win_size, self.attention.scale
            attention = LocalAttention(position_table(projected), rate, window, scale)
        logits = self.as_one_op(x, lengths, projected=projected, attention=attention)
        if logits is None:
            logits = self.classify(self._after_projection(projected, [], lengths), x, lengths)
        return logits

    def features(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        options: Any = {"lengths": lengths, "channels_last": inner_layout(x)}
        if not self.attends_globally:
            return self._after_projection(call(self.conv_in, x, **options), [], lengths)
        # Both projections must see the same dropped input.
        rate = self.conv_in.dropout if isinstance(self.conv_in, Projection) else 0.0
        x = dk.dropout_add(x, dropout=rate, training=self.training, lengths=lengths)
        projected = call(self.conv_in, x, drop=False, **options)
        q = call(self.conv_in, self._add_positioned(x, x, lengths), drop=False, **options)
        attended = dk.window_attention(q, q, q, scale=_GLOBAL_SCALE, lengths=lengths)
        return self._after_projection(projected, [attended], lengths)

    def _after_projection(
        self, projected: Tensor, added: list[Tensor], lengths: Tensor | None
    ) -> Tensor:
        features = call(self.layers, projected, lengths)
        if self.attention is not None:
            positioned = self._add_positioned(features, projected, lengths)
            added = [*added, call(self.attention, positioned, lengths)]
        return sum(added, features)

    def _add_positioned(self, base: Tensor, x: Tensor, lengths: Tensor | None) -> Tensor:
        return dk.dropout_add(
            x + position_table(x),
            base,
            dropout=self.position_dropout,
            training=self.training,
            lengths=lengths,
        )

    def features_in_chunks(
        self, x: FrameSource, then: Callable[[Tensor], Tensor] = lambda features: features
    ) -> FrameSource:
        """`then` is applied to each frame before it is stored."""
        if self.attends_globally:
            return FrameSource.of(then(self.features(x.read(0, x.frames), None)))
        if self.attention is None:
            return on_disk(sweep(lambda part: then(self.features(part, None)), [x], reach(self)))
        stacked = self._before_ltam(x)
        weights = self._lag_weights(stacked)

        def attend(part: Tensor) -> Tensor:
            z, u = part.chunk(2, 1)
            return then(z + (u + Spectrum(u, len(weights) // 2).filtered(weights.to(u)[None])) / 2)

        return on_disk(sweep(attend, [stacked], len(weights) // 2))

    def in_chunks(self, x: FrameSource) -> FrameSource:
        return self.features_in_chunks(x, self.conv_out)

    def ltam_weights(self, x: FrameSource) -> Tensor:
        """The video's weight for each lag from −radius to radius."""
        # A GPU would plan its FFT anew for each length, which takes longer than the sums.
        return self._lag_weights(self._before_ltam(x).map(Tensor.cpu))

    def _before_ltam(self, x: FrameSource) -> FrameSource:
        """The layers' output and LTAM's input, stacked along the channels."""

        def parts() -> Iterator[Tensor]:
            for first, (part,), own in with_halos([x], reach(self)):
                h = self.conv_in(part)
                z = self.layers(h)
                yield torch.cat([z, z + (h + position_table(h, first))], 1)[..., own]

        return on_disk(parts())

    def _lag_weights(self, stacked: FrameSource) -> Tensor:
        assert self.attention is not None
        window = self.attention.win_size
        sums: Any = 0
        for _, (part,), own in with_halos([stacked], window // 2):
            u = part[0].chunk(2)[1].double()
            size = (u.shape[1] + window + 255) // 256 * 256
            spectra = torch.fft.rfft(u[:, own], size).conj() * torch.fft.rfft(
                u[:, own.start :], size
            )
            sums = sums + torch.fft.irfft(spectra.sum(0), size)[: window // 2 + 1]
        factor, per_frame = score_factor(self.attention.scale, window, len(u))
        scale = factor / stacked.frames if per_frame else factor
        return (scale * torch.cat([sums[1:].flip(0), sums])).softmax(0)


def bare_affine(module: nn.Module) -> tuple[Tensor, Tensor] | None:
    """A layer's weight and bias, or None if it has a hook or was replaced, and must be called."""
    kind = type(module)
    if kind not in (nn.Linear, Projection, DilatedConv1d) or has_global_hooks():
        return None
    weights = bare_weights([module], [kind])
    return None if weights is None or weights[1] is None else (weights[0], weights[1])


def thinned_projection(
    layer: nn.Module,
    x: Tensor,
    channels: Tensor | None,
    frames: Tensor | None,
    lengths: Tensor | None,
) -> Tensor:
    """layer(x · channels · frames), channels last, for factors of (batch, C, 1) and (batch, 1, T).

    The factors go to the weights and the result, which spares two passes over the wide input.
    """
    if channels is None or frames is None or (weights := bare_affine(layer)) is None:
        x = (
            x
            if channels is None or frames is None
            else zero_padding(x, lengths) * channels * frames
        )
        return call(layer, x, lengths, channels_last=True)
    parts = [
        dk.projection(
            x[n, None], weights[0] * channels[n], None, channels_last=True,
            lengths=None if lengths is None else lengths[n, None],
        ).mT
        for n in range(len(x))
    ]  # fmt: skip
    y = torch.cat(parts)
    return torch.addcmul(weights[1].to(y.dtype), y, frames.mT.to(y.dtype)).mT


def _first_stages(model: nn.Module) -> list[FirstStage]:
    return [part for part in model.modules() if isinstance(part, FirstStage)]


def check_length(model: nn.Module, frames: int, source: object) -> None:
    if frames > MAX_GTAM_FRAMES and any(stage.attends_globally for stage in _first_stages(model)):
        raise DassError(
            f"{source}: has {frames:,} frames, and global attention takes {MAX_GTAM_FRAMES:,} at "
            "most; use --subsample or local attention"
        )


def ltam_weights(model: nn.Module, x: FrameSource) -> Tensor | None:
    """None for a model without LTAM."""
    return next((stage.ltam_weights(x) for stage in _first_stages(model) if stage.attention), None)


def refine(
    stages: nn.ModuleList, logits: Tensor, lengths: Tensor | None, multi_label: bool = False
) -> list[Tensor]:
    """`logits`, followed by each stage's. A stage reads the probabilities of the one before."""
    results = [logits]
    stage: Any
    for stage in stages:
        if multi_label:
            results.append(stage(results[-1].sigmoid(), lengths=lengths))
            continue
        is_bare = dispatch.is_for_gpu(logits) and is_plain(stage, SingleStageTCN)
        fused = stage.as_one_op(results[-1], lengths, softmax=True) if is_bare else None
        results.append(stage(results[-1].softmax(1), lengths=lengths) if fused is None else fused)
    return results


def refine_in_chunks(
    stages: Iterable[Any], logits: FrameSource, multi_label: bool = False
) -> FrameSource:
    """The last logits of `refine`. A stage that is not plain convolutions has `in_chunks`."""
    for stage in stages:
        x = logits.map(lambda part: part.sigmoid() if multi_label else part.softmax(1))
        logits = stage.in_chunks(x) if hasattr(stage, "in_chunks") else convolve(stage, x)
    return logits


def position_table(like: Tensor, first: int = 0) -> Tensor:
    """Sines on the even channels and cosines on the odd ones, from the frame `first`."""
    channels, frames = like.shape[1:]
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or type(like) is not Tensor
    # A table made under torch.func belongs to that transform, so it cannot be kept.
    if is_traced or is_transformed() or first + frames > _MAX_KEPT_FRAMES:
        return _computed(channels, first, frames, like.dtype, like.device)
    size = 2 ** (first + frames - 1).bit_length()
    table = _kept(channels, size, like.dtype, like.device, layout.is_channels_last(like))
    return table[:, first : first + frames]


# Tables are never freed, since a CUDA graph may hold their address. Sizes are powers of two.
@functools.cache
def _kept(
    channels: int, frames: int, dtype: torch.dtype, device: torch.device, channels_last: bool
) -> Tensor:
    table = _computed(channels, 0, frames, dtype, torch.device("cpu"))
    # The copy waits for the device, so every stream may then read it.
    return (table.T.contiguous().T if channels_last else table).to(device)


def _computed(
    channels: int, first: int, frames: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    options: dict[str, Any] = {"dtype": torch.promote_types(dtype, torch.float32), "device": device}
    rates = torch.exp(torch.arange(0, channels, 2, **options) * (-math.log(10000) / channels))
    angles = rates[:, None] * torch.arange(first, first + frames, **options)
    return torch.stack([angles.sin(), angles.cos()], 1).flatten(0, 1)[:channels].to(dtype)
