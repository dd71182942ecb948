"""The convolutional stage, with the changes that DASS makes to a network's first one."""

from typing import Any

from torch import Tensor, nn

import dass_kernels as dk
from dass.models.positions import position_table
from dass_kernels.nn import DualDilatedLayer, SelfLocalAttention, SingleStageTCN
from dass_kernels.ops.dilated_conv1d import inner_layout
from dass_kernels.ops.ltam import Scale

ATTENTIONS = ("none", "local", "global", "both")
# As published, whatever the width.
_GLOBAL_SCALE = 1 / 64


class DualLayers(nn.ModuleList):
    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:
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
        return self.classify(self.features(x, lengths), x, lengths)

    def features(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        added = []
        options: Any = {"lengths": lengths, "channels_last": inner_layout(x)}
        if self.attends_globally:
            # Both projections must see the same dropped input.
            weight, bias, rate = self.conv_in.weight, self.conv_in.bias, self.conv_in.dropout
            x = dk.dropout_add(x, dropout=rate, training=self.training, lengths=lengths)
            projected = dk.projection(x, weight, bias, **options)
            q = dk.projection(self._add_positioned(x, x, lengths), weight, bias, **options)
            added.append(dk.window_attention(q, q, q, scale=_GLOBAL_SCALE, lengths=lengths))
        else:
            projected = self.conv_in(x, **options)
        features: Tensor = self.layers(projected, lengths=lengths)
        if self.attention is not None:
            positioned = self._add_positioned(features, projected, lengths)
            added.append(self.attention(positioned, lengths=lengths))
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
    for stage in stages:
        results.append(stage(results[-1].softmax(1), lengths=lengths))
    return results
