"""ASFormer: MS-TCN's stages, with attention over blocks of frames in each layer."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dass_kernels as dk
from dass.models.chunks import FrameSource, convolve, labels_of, on_disk, sweep
from dass.models.mstcn import PLAIN_RENAMES
from dass.models.segmenter import Output, Recipe, Segmenter
from dass.models.spec import (
    SIZES,
    ModelSpec,
    Options,
    PeerFormat,
    StateDict,
    check_given,
    has_key,
    out_channels,
    read_sizes,
)
from dass_kernels import dispatch
from dass_kernels.layout import is_channels_last
from dass_kernels.nn import DilatedConv1d, Projection
from dass_kernels.nn.children import call
from dass_kernels.nn.dilated_conv1d import bare_1x1
from dass_kernels.ops.attention_residual import Convolution, attention_layers, composed, is_one_op
from dass_kernels.ops.checks import checked_lengths, dropout_rate
from dass_kernels.ops.window_attention import Blocks
from dass_kernels.reference.instance_norm import EPSILON, instance_norm
from dass_kernels.reference.padding import zero_padding
from dass_kernels.torch_internals import CHILDREN, bare_weights, has_global_hooks, is_plain

_KINDS = (DilatedConv1d, *[Projection] * 5)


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
        # `convolutions` relies on this order.
        self.conv_dilated = DilatedConv1d(n_features, n_features, 3, block)
        self.query_conv = Projection(n_features, key_features)
        self.key_conv = Projection(n_features, key_features)
        self.value_conv = Projection(n_features, value_features)
        self.conv_out = Projection(value_features, n_features)
        self.conv_in = Projection(n_features, n_features)

    def forward(self, x: Tensor, memory: Tensor | None, lengths: Tensor | None) -> Tensor:
        """A decoder takes its values from `memory`, the features of the stage before."""
        if (convolutions := self.convolutions()) is None:
            return self._call_children(x, memory, checked_lengths(lengths, x), instance_norm)
        return dk.attention_residual(
            x,
            convolutions,
            self.block,
            memory=memory,
            alpha=self.alpha,
            blocks=self.window,
            dropout=self.dropout,
            training=self.training,
            lengths=lengths,
        )

    def convolutions(self) -> list[Convolution] | None:
        """The weights and biases for one op, or None if the children must be called."""
        parts: Any = list(self.__dict__[CHILDREN].values())[: len(_KINDS)]
        weights = None if has_global_hooks() else bare_weights(parts, _KINDS)
        if weights is None or any(part.dropout for part in parts[1:]):
            return None
        if parts[0].causal or parts[0].dilation[0] != self.block:
            return None
        return list(zip(weights[::2], weights[1::2], strict=True))

    def _call_children(
        self, x: Tensor, memory: Tensor | None, lengths: Tensor | None, norm: Callable[..., Tensor]
    ) -> Tensor:
        gated = zero_padding(call(self.conv_dilated, x, lengths).relu(), lengths)
        normed = norm(gated, lengths)
        q, k = call(self.query_conv, normed, lengths), call(self.key_conv, normed, lengths)
        v = call(self.value_conv, normed if memory is None else memory, lengths)
        attended = dk.window_attention(q, k, v, self.block, blocks=self.window, lengths=lengths)
        mixed = gated + self.alpha * call(self.conv_out, attended.relu(), lengths)
        branch = call(self.conv_in, mixed, lengths)
        return dk.dropout_add(
            branch, x, dropout=self.dropout, training=self.training, lengths=lengths
        )

    def in_chunks(self, x: FrameSource, memory: list[FrameSource]) -> FrameSource:
        """One pass finds the norm's mean and variance over the video, and a second uses them."""
        sums: Any = 0
        for gated in sweep(lambda part: self.conv_dilated(part).relu(), [x], self.block):
            wide = gated.double()
            sums = sums + torch.stack(
                [wide.sum(2, keepdim=True), wide.square().sum(2, keepdim=True)]
            )
        mean, square = sums / x.frames
        mean, factor = mean.float(), (square - mean.square() + EPSILON).rsqrt().float()

        def norm(gated: Tensor, _: Tensor | None) -> Tensor:
            normed: Tensor = (gated - mean) * factor
            return normed

        def finish(part: Tensor, values: Tensor | None = None) -> Tensor:
            if (convolutions := self.convolutions()) is None:
                return self._call_children(part, values, None, norm)
            options = (self.block, self.window, self.alpha, 0.0, None)
            return composed(part, values, convolutions, *options, norm)

        return on_disk(sweep(finish, [x, *memory], 2 * self.block))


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
        inner = is_one_op(x) or dispatch.is_for_gpu(x) or None
        drops_one = self.training and channel_dropout and len(x) == 1
        if drops_one and (entry := bare_1x1(self.conv_in)) is not None:
            # Dropping one video's channels from the weights spares a pass over its frames.
            weight, bias = entry
            weight = weight * F.dropout(torch.ones_like(weight[:1]), channel_dropout, self.training)
            features = dk.projection(x, weight, bias, lengths=lengths, channels_last=inner)
        else:
            x = F.dropout1d(x, channel_dropout, self.training)
            features = call(self.conv_in, x, lengths, channels_last=inner)
        features = self._through_layers(features, memory, lengths)
        return call(self.conv_out, features, lengths, channels_last=is_channels_last(x)), features

    def _through_layers(self, x: Tensor, memory: Tensor | None, lengths: Tensor | None) -> Tensor:
        layers: list[Any] = list(self.layers)
        if dispatch.is_for_gpu(x) and all(is_plain(layer, AttentionLayer) for layer in layers):
            settings = [(u.alpha, u.window, dropout_rate(u.dropout, u.training)) for u in layers]
            parts, sizes = [u.convolutions() for u in layers], [u.block for u in layers]
            if all(own == settings[0] for own in settings) and all(p is not None for p in parts):
                alpha, blocks, rate = settings[0]
                return attention_layers(
                    x, parts, sizes, memory=memory, alpha=alpha, blocks=blocks, dropout=rate,
                    training=True, lengths=lengths,
                )  # fmt: skip
        for layer in layers:
            x = layer(x, memory, lengths)
        return x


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
        multi_label: bool = False,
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

        self.channel_dropout, self.multi_label = channel_dropout, multi_label
        self.stage1 = stage(in_channels, 1.0)
        self.stages = nn.ModuleList(stage(n_classes, math.exp(-3 * s)) for s in range(n_stages - 1))

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Output:
        logits, features = self.stage1(x, None, lengths, self.channel_dropout)
        stages = [logits]
        for stage in self.stages:
            logits, features = stage(self.probabilities(logits), features, lengths)
            stages.append(logits)
        return Output(stages, lengths)

    def run_in_chunks(self, x: FrameSource) -> tuple[FrameSource, Tensor]:
        memory: list[FrameSource] = []
        stage: Any
        for stage in (self.stage1, *self.stages):
            features = convolve(stage.conv_in, x)
            for layer in stage.layers:
                features = layer.in_chunks(features, memory)
            logits, memory = convolve(stage.conv_out, features), [features]
            x = logits.map(self.probabilities)
        return logits, labels_of(logits, self.likeliest)


def _read_options(state: StateDict, window: str = "released") -> Options:
    check_given("window", window, ("released", "corrected"))
    return read_sizes(state) | {
        "key_features": out_channels(state, "stage1.layers.0.key_conv"),
        "value_features": out_channels(state, "stage1.layers.0.value_conv"),
        "window": window,
    }


SPEC = ModelSpec(
    ASFormer,
    SIZES
    | {"key_features": None, "value_features": None, "window": "released", "channel_dropout": 0.3},
    Recipe(epochs=120, weight_decay=1e-5, halve_on_plateau=True),
    PeerFormat(
        lambda keys: has_key(keys, r"encoder\.layers\.0\.att_layer"),
        [
            (r"^encoder\.", "stage1."),
            (r"^decoders\.", "stages."),
            (r"feed_forward\.layer\.0", "conv_dilated"),
            (r"att_layer\.", ""),
            *PLAIN_RENAMES,
        ],
        _read_options,
        lambda options: {"window": "corrected, for code with the authors' later mask"},
    ),
    takes_partial_labels=True,
    takes_multi_label=True,
)
