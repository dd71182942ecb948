"""First stages that add attention to a plain stage."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dass_kernels.nn import SelfLocalAttention, SingleStageTCN
from dass_kernels.ops.ltam import Scale


def position_table(like: Tensor) -> Tensor:
    """Sines on the even channels and cosines on the odd ones, for any width and length."""
    channels, frames = like.shape[1:]
    options: dict[str, Any] = {
        "dtype": torch.promote_types(like.dtype, torch.float32),
        "device": like.device,
    }
    rates = torch.exp(torch.arange(0, channels, 2, **options) * (-math.log(10000) / channels))
    angles = rates[:, None] * torch.arange(frames, **options)
    return torch.stack([angles.sin(), angles.cos()], 1).flatten(0, 1)[:channels].to(like.dtype)


class LocalAttentionStage(SingleStageTCN):
    """h = conv_in(x);  z = layers(h);  conv_out(z + LTAM(z + dropout(h + positions)))."""

    def __init__(
        self,
        in_channel: int,
        n_features: int,
        n_classes: int,
        n_layers: int,
        *,
        window: int,
        scale: Scale,
        dropout: float,
        **options: Any,
    ) -> None:
        super().__init__(in_channel, n_features, n_classes, n_layers, dropout=dropout, **options)
        self.position_dropout = dropout
        self.attention = SelfLocalAttention(n_features, window, scale=scale)

    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        projected = self.conv_in(x, lengths=lengths)
        features = self.layers(projected, lengths=lengths)
        positioned = F.dropout(
            projected + position_table(projected), self.position_dropout, self.training
        )
        attended = self.attention(features + positioned, lengths=lengths)
        logits: Tensor = self.conv_out(features + attended, lengths=lengths)
        return logits
