"""ASFormer: MS-TCN's stages, with attention over blocks of frames in each layer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dass_kernels as dk
from dass.models.output import Output
from dass.models.segmenter import Segmenter
from dass_kernels.nn import DilatedConv1d, Projection
from dass_kernels.ops.window_attention import Blocks
from dass_kernels.reference.padding import zero_padding

EPSILON = 1e-5


def instance_norm(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Over each video's own frames. The padding of `x` must be zero."""
    if lengths is None:
        # Unlike torch's instance norm, this takes a single frame.
        return torch.group_norm(x, x.shape[1], eps=EPSILON)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    counts = lengths.to(x.device).clamp(min=1)[:, None, None]
    centred = zero_padding(wide - wide.sum(2, keepdim=True) / counts, lengths)
    variance = centred.square().sum(2, keepdim=True) / counts
    return (centred * (variance + EPSILON).rsqrt()).to(x.dtype)


class AttentionLayer(nn.Module):
    """g = relu(conv_dilated(x));  x + dropout(conv_in(g + alpha · attention(norm(g))))."""

    def __init__(
        self,
        block: int,
        n_features: int,
        key_features: int,
        value_features: int,
        alpha: float,
        window: Blocks,
        dropout: float,
    ) -> None:
        super().__init__()
        self.block, self.alpha, self.window, self.dropout = block, alpha, window, dropout
        self.conv_dilated = DilatedConv1d(n_features, n_features, 3, block)
        self.query_conv = Projection(n_features, key_features)
        self.key_conv = Projection(n_features, key_features)
        self.value_conv = Projection(n_features, value_features)
        self.conv_out = Projection(value_features, n_features)
        self.conv_in = Projection(n_features, n_features)

    def forward(self, x: Tensor, memory: Tensor | None, lengths: Tensor | None) -> Tensor:
        """A decoder takes its values from `memory`, the features of the stage before."""
        gated = self.conv_dilated(x, lengths=lengths).relu_()
        return self.finish(x, gated, instance_norm(gated, lengths), memory, lengths)

    def finish(
        self,
        x: Tensor,
        gated: Tensor,
        normed: Tensor,
        memory: Tensor | None,
        lengths: Tensor | None,
    ) -> Tensor:
        if memory is None:
            q, k, v = _project(normed, [self.query_conv, self.key_conv, self.value_conv], lengths)
        else:
            q, k = _project(normed, [self.query_conv, self.key_conv], lengths)
            v = self.value_conv(memory, lengths=lengths)
        attended = dk.window_attention(q, k, v, self.block, blocks=self.window, lengths=lengths)
        assert self.conv_out.bias is not None
        weight, bias = self.alpha * self.conv_out.weight, self.alpha * self.conv_out.bias
        attended = dk.projection(attended.relu(), weight, bias, lengths=lengths)
        branch = self.conv_in(attended.add_(gated), lengths=lengths)
        return dk.dropout_add(branch, x, dropout=self.dropout, training=self.training)


def _project(x: Tensor, projections: list[Any], lengths: Tensor | None) -> tuple[Tensor, ...]:
    """In one pass over `x`."""
    weight = torch.cat([projection.weight for projection in projections])
    bias = torch.cat([projection.bias for projection in projections])
    widths = [projection.out_channels for projection in projections]
    return tuple(dk.projection(x, weight, bias, lengths=lengths).split(widths, 1))


class AttentionStage(nn.Module):
    def __init__(
        self, in_channels: int, n_features: int, n_classes: int, n_layers: int, **options: Any
    ) -> None:
        super().__init__()
        self.conv_in = Projection(in_channels, n_features)
        self.layers = nn.ModuleList(
            AttentionLayer(2**layer, n_features, **options) for layer in range(n_layers)
        )
        self.conv_out = Projection(n_features, n_classes)

    def forward(
        self, x: Tensor, memory: Tensor | None, lengths: Tensor | None, channel_dropout: float = 0
    ) -> tuple[Tensor, Tensor]:
        """The logits, and the features that they come from."""
        weight: Tensor = self.conv_in.weight
        if len(x) == 1:
            # Dropping one video's channels from the weights spares a pass over its frames.
            weight = weight * F.dropout(torch.ones_like(weight[:1]), channel_dropout, self.training)
        else:
            x = F.dropout1d(x, channel_dropout, self.training)
        features = dk.projection(x, weight, self.conv_in.bias, lengths=lengths)
        for layer in self.layers:
            features = layer(features, memory, lengths)
        return self.conv_out(features, lengths=lengths), features


class ASFormer(Segmenter):
    def __init__(
        self,
        in_channels: int,
        n_classes: int,
        *,
        n_stages: int,
        n_layers: int,
        n_features: int,
        key_features: int | None,
        value_features: int | None,
        window: Blocks,
        dropout: float,
        channel_dropout: float,
    ) -> None:
        super().__init__()
        if window not in ("released", "corrected"):
            raise ValueError(f"window must be released or corrected, not {window!r}")

        def stage(width: int, alpha: float) -> AttentionStage:
            return AttentionStage(
                width,
                n_features,
                n_classes,
                n_layers,
                key_features=key_features or max(1, n_features // 2),
                value_features=value_features or max(1, n_features // 2),
                alpha=alpha,
                window=window,
                dropout=dropout,
            )

        self.channel_dropout = channel_dropout
        self.stage1 = stage(in_channels, 1.0)
        self.stages = nn.ModuleList(stage(n_classes, math.exp(-3 * s)) for s in range(n_stages - 1))

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Output:
        logits, features = self.stage1(x, None, lengths, self.channel_dropout)
        stages = [logits]
        for stage in self.stages:
            logits, features = stage(logits.softmax(1), features, lengths)
            stages.append(logits)
        return Output(stages, lengths)
