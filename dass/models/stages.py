"""The convolutional stage, with the changes that DASS makes to a network's first one."""

import math
from typing import Any

import torch
from torch import Tensor, nn

import dass_kernels as dk
from dass_kernels.nn import DualDilatedLayer, SelfLocalAttention, SingleStageTCN
from dass_kernels.ops.ltam import Scale

ATTENTIONS = ("none", "local", "global", "both")
# As published, whatever the width.
_GLOBAL_SCALE = 1 / 64


def position_table(like: Tensor, first: int = 0) -> Tensor:
    """Sines on the even channels and cosines on the odd ones, from the frame `first`."""
    channels, frames = like.shape[1:]
    options: dict[str, Any] = {
        "dtype": torch.promote_types(like.dtype, torch.float32),
        "device": like.device,
    }
    rates = torch.exp(torch.arange(0, channels, 2, **options) * (-math.log(10000) / channels))
    angles = rates[:, None] * torch.arange(first, first + frames, **options)
    return torch.stack([angles.sin(), angles.cos()], 1).flatten(0, 1)[:channels].to(like.dtype)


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
        logits: Tensor = self.conv_out(self.features(x, lengths), lengths=lengths)
        return logits

    def features(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        added = []
        if self.attends_globally:
            # Both projections must see the same dropped input.
            weight, bias, rate = self.conv_in.weight, self.conv_in.bias, self.conv_in.dropout
            x = dk.dropout_add(x, dropout=rate, training=self.training, lengths=lengths)
            projected = dk.projection(x, weight, bias, lengths=lengths)
            q = dk.projection(self._add_positioned(x, x, lengths), weight, bias, lengths=lengths)
            added.append(dk.window_attention(q, q, q, scale=_GLOBAL_SCALE, lengths=lengths))
        else:
            projected = self.conv_in(x, lengths=lengths)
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
