"""The convolutional stage, with the changes that DASS makes to a network's first one."""

from typing import Any

from torch import Tensor, nn

import dass_kernels as dk
from dass.models.positions import position_table
from dass_kernels import dispatch
from dass_kernels.hooks import is_plain
from dass_kernels.nn import DualDilatedLayer, SelfLocalAttention, SingleStageTCN
from dass_kernels.ops.dilated_conv1d import inner_layout
from dass_kernels.ops.ltam import Scale
from dass_kernels.ops.stage import DUAL_TAPS, Layers, LocalAttention, try_stage

ATTENTIONS = ("none", "local", "global", "both")
# As published, whatever the width.
_GLOBAL_SCALE = 1 / 64


class DualLayers(nn.ModuleList):
    def as_one_op(self) -> Layers | None:
        """What a stage needs to run them itself, if that changes nothing."""
        layers: list[Any] = list(self)
        rates = [layer.dropout.p if layer.dropout.training else 0.0 for layer in layers]
        is_hooked = not all(is_plain(layer, DualDilatedLayer) for layer in layers)
        if is_hooked or not is_plain(self, DualLayers) or min(rates) != max(rates):
            return None
        parts = [p for u in layers for p in (u.conv_dilated_1, u.conv_dilated_2, u.conv_fusion)]
        parameters = [parameter for part in parts for parameter in (part.weight, part.bias)]
        dilations = [part.dilation[0] for index, part in enumerate(parts) if index % 3 < 2]
        return Layers(parameters, dilations, DUAL_TAPS, False, True, rates[0])

    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        layers = self.as_one_op() if dispatch.is_for_gpu(x) else None
        if layers is not None and (y := try_stage(x, layers, lengths)) is not None:
            return y
        for layer in self:
            x = layer(x, lengths=lengths)
        return x


class FirstStage(SingleStageTCN):
    """With h = conv_in(x), z = layers(h) and PE(v) = dropout(v + positions), conv_out reads z,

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
        projected = self.conv_in(x, lengths=lengths, channels_last=inner_layout(x))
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
            return self._after_projection(self.conv_in(x, **options), [], lengths)
        # Both projections must see the same dropped input.
        weight, bias, rate = self.conv_in.weight, self.conv_in.bias, self.conv_in.dropout
        x = dk.dropout_add(x, dropout=rate, training=self.training, lengths=lengths)
        projected = dk.projection(x, weight, bias, **options)
        q = dk.projection(self._add_positioned(x, x, lengths), weight, bias, **options)
        attended = dk.window_attention(q, q, q, scale=_GLOBAL_SCALE, lengths=lengths)
        return self._after_projection(projected, [attended], lengths)

    def _after_projection(
        self, projected: Tensor, added: list[Tensor], lengths: Tensor | None
    ) -> Tensor:
        features: Tensor = self.layers(projected, lengths=lengths)
        if self.attention is not None:
            positioned = self._add_positioned(features, projected, lengths)
            added = [*added, self.attention(positioned, lengths=lengths)]
        return sum(added, features)

    def _add_positioned(self, base: Tensor, x: Tensor, lengths: Tensor | None) -> Tensor:
        return dk.dropout_add(
            x + position_table(x),
            base,
            dropout=self.position_dropout,
            training=self.training,
            lengths=lengths,
        )


def refine(stages: nn.ModuleList, logits: Tensor, lengths: Tensor | None) -> list[Tensor]:
    """`logits`, then those of each stage on the softmax of the one before."""
    results = [logits]
    stage: Any
    for stage in stages:
        is_bare = dispatch.is_for_gpu(logits) and is_plain(stage, SingleStageTCN)
        fused = stage.as_one_op(results[-1], lengths, softmax=True) if is_bare else None
        results.append(stage(results[-1].softmax(1), lengths=lengths) if fused is None else fused)
    return results
