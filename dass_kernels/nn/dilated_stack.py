import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from dass_kernels import dispatch
from dass_kernels.gpu.arguments import TILE
from dass_kernels.layout import is_channels_last
from dass_kernels.nn.dilated_conv1d import DilatedConv1d, Projection
from dass_kernels.ops.checks import times_mask
from dass_kernels.ops.dilated_conv1d import inner_layout
from dass_kernels.ops.dilated_stack import dilated_stack, flat_stack
from dass_kernels.ops.stage import Layers, LocalAttention, try_stage
from dass_kernels.torch_internals import is_plain


class _AcceptsConv1x1Keys(nn.Module):
    """Lets `conv_in`, which is ASRF's name, also load from MS-TCN's `conv_1x1` keys."""

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name in ("weight", "bias"):
            ours, theirs = f"{prefix}conv_in.{name}", f"{prefix}conv_1x1.{name}"
            if theirs in state_dict and ours not in state_dict:
                state_dict[ours] = state_dict.pop(theirs)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class DilatedResidualLayer(_AcceptsConv1x1Keys):
    """MS-TCN's layer: x + dropout(conv_in(relu(conv_dilated(x)))).

    `module(x, mask=None, lengths=None)` takes and returns (batch, channels, frames). The first row
    of `mask`, which is (batch, rows, frames), multiplies the result.

    Args:
        dilation: The distance between taps, in frames.
        in_channels: The layer's width.
        out_channels: Must equal `in_channels`.
        kernel_size: The number of taps. It must be odd unless `causal`.
        dropout: The dropout probability in training.
        causal: Whether a frame reads only itself and earlier frames.
    """

    def __init__(
        self,
        dilation: int,
        in_channels: int,
        out_channels: int,
        *,
        kernel_size: int = 3,
        dropout: float = 0.5,
        causal: bool = False,
    ) -> None:
        super().__init__()
        if in_channels != out_channels:
            raise ValueError(
                f"a residual layer keeps its width, so it cannot take {in_channels} channels "
                f"to {out_channels}"
            )
        self.conv_dilated = DilatedConv1d(
            in_channels, out_channels, kernel_size, dilation, causal=causal
        )
        self.conv_in = Projection(out_channels, out_channels)
        # This module is never called. It holds the rate and the mode where other code expects them.
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> Tensor:
        return _run_layers([self], x, mask, lengths)


class DilatedStack(nn.ModuleList):
    """A list of `DilatedResidualLayer`s that run in turn as one op.

    `module(x, mask=None, lengths=None)` takes and returns (batch, channels, frames). The layers'
    own `forward` is not called, so neither are their hooks.

    Args:
        modules: The layers, all of one width.
    """

    # If `can_flatten()`, an optimiser may set this to a flat leaf tensor that shares the
    # parameters' memory. That tensor then gets the gradient instead of the parameters.
    flat_parameters: Tensor | None = None

    def can_flatten(self) -> bool:
        """Whether all layers have equal settings, and all their parameters are trained."""
        layers: list[Any] = list(self)
        trained = sum(parameter.requires_grad for parameter in self.parameters())
        return trained == 4 * len(layers) and len(set(map(_settings, layers))) == 1

    def as_one_op(self) -> Layers | None:
        """The layers as `try_stage` takes them, or None if one op would behave differently."""
        layers: list[Any] = list(self)
        if not layers or not is_plain(self, DilatedStack):
            return None
        settings, parameters = _settings(layers[0]), [self.flat_parameters]
        if self.flat_parameters is None:
            if any(_settings(layer) != settings for layer in layers):
                return None
            pairs = [(layer.conv_dilated, layer.conv_in) for layer in layers]
            parameters = [p for pair in pairs for part in pair for p in (part.weight, part.bias)]
        rate, causal, kernel_size = settings
        dilations = [layer.conv_dilated.dilation[0] for layer in layers]
        return Layers(parameters, dilations, kernel_size, causal, False, rate)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> Tensor:
        layers: list[Any] = list(self)
        if self.flat_parameters is None:
            return _run_layers(layers, x, mask, lengths)
        rate, causal, kernel_size = _settings(layers[0])
        dilations = [layer.conv_dilated.dilation[0] for layer in layers]
        return flat_stack(
            x, self.flat_parameters, kernel_size, dilations, rate, causal, lengths, mask
        )


class SingleStageTCN(_AcceptsConv1x1Keys):
    """One stage of MS-TCN: a 1×1 convolution, dilated residual layers, and another 1×1.

    `module(x, mask=None, lengths=None)` maps (batch, in_channel, frames) to logits of (batch,
    n_classes, frames). The first row of `mask`, which is (batch, rows, frames), multiplies each
    layer's result and the logits.

    Args:
        in_channel: The input's channels.
        n_features: The layers' width.
        n_classes: The output's channels.
        n_layers: The layers have the dilations 1, 2, 4, … up to 2^(n_layers − 1).
        first_dilation: Layers with a smaller dilation are left out, which is sparse sampling.
        kernel_size: The layers' number of taps. It must be odd unless `causal`.
        dropout: The dropout probability in each layer.
        input_dropout: The dropout probability on the stage's input.
        causal: Whether a frame reads only itself and earlier frames.
    """

    def __init__(
        self,
        in_channel: int,
        n_features: int,
        n_classes: int,
        n_layers: int,
        *,
        first_dilation: int = 1,
        kernel_size: int = 3,
        dropout: float = 0.5,
        input_dropout: float = 0.0,
        causal: bool = False,
    ) -> None:
        super().__init__()
        dilations = [2**layer for layer in range(n_layers)]
        if first_dilation not in dilations:
            raise ValueError(f"first_dilation must be one of {dilations}, not {first_dilation}")
        self.conv_in = Projection(in_channel, n_features, dropout=input_dropout)
        self.layers = DilatedStack(
            DilatedResidualLayer(
                dilation,
                n_features,
                n_features,
                kernel_size=kernel_size,
                dropout=dropout,
                causal=causal,
            )
            for dilation in dilations[dilations.index(first_dilation) :]
        )
        self.conv_out = Projection(n_features, n_classes)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> Tensor:
        logits = self.as_one_op(x, lengths, mask)
        if logits is None:
            projected = self.conv_in(x, lengths=lengths, channels_last=inner_layout(x))
            logits = self.as_one_op(x, lengths, mask, projected=projected)
        if logits is None:
            logits = self.classify(self.layers(projected, mask, lengths=lengths), x, lengths)
        return times_mask(logits, mask)

    def as_one_op(
        self,
        x: Tensor,
        lengths: Tensor | None,
        mask: Tensor | None = None,
        *,
        softmax: bool = False,
        projected: Tensor | None = None,
        attention: LocalAttention | None = None,
    ) -> Tensor | None:
        """The stage's logits from one fused op, or None.

        The input is `x`, or its softmax if `softmax`. If `projected` is given, it is the result of
        `conv_in` and the op starts from there. The result is None if no backend has the stage as
        one op, or if that would skip a hook.
        """
        if not dispatch.is_for_gpu(x) or not _is_plain_1x1(self.conv_out):
            return None
        first, last, entry = self.conv_in, self.conv_out, None
        if projected is None:
            if not _is_plain_1x1(first) or first.in_channels > TILE:
                return None
            entry = first.weight, first.bias
        layers = self.layers.as_one_op() if hasattr(self.layers, "as_one_op") else None
        if layers is None:
            return None
        return try_stage(
            x if projected is None else projected, layers, lengths, mask, softmax=softmax,
            entry=entry, attention=attention, classifier=(last.weight, last.bias),
            channels_last=x.dim() == 3 and is_channels_last(x),
        )  # fmt: skip

    def classify(self, features: Tensor, x: Tensor, lengths: Tensor | None) -> Tensor:
        """The logits, in the layout of the stage's input `x`."""
        logits: Tensor = self.conv_out(features, lengths=lengths, channels_last=is_channels_last(x))
        return logits


class SingleStageModel(SingleStageTCN):
    """`SingleStageTCN` with the constructor of MS-TCN's and TeCNO's code.

    `module(x, mask=None, lengths=None)` maps (batch, dim, frames) to logits of (batch, num_classes,
    frames).

    Args:
        num_layers: The number of residual layers.
        num_f_maps: The layers' width.
        dim: The input's channels.
        num_classes: The output's channels.
        causal_conv: Whether a frame reads only itself and earlier frames.
    """

    def __init__(
        self,
        num_layers: int,
        num_f_maps: int,
        dim: int,
        num_classes: int,
        causal_conv: bool = False,
    ) -> None:
        super().__init__(dim, num_f_maps, num_classes, num_layers, causal=causal_conv)


def _is_plain_1x1(projection: Projection) -> bool:
    return is_plain(projection, Projection) and not (projection.training and projection.dropout)


def _run_layers(
    layers: Sequence[Any], x: Tensor, mask: Tensor | None, lengths: Tensor | None
) -> Tensor:
    """Runs consecutive layers with equal settings as one op. Normally that is all of them."""
    for (rate, causal, _), group in itertools.groupby(layers, key=_settings):
        convolutions = [(layer.conv_dilated, layer.conv_in) for layer in group]
        x = dilated_stack(
            x,
            [(first.weight, first.bias, last.weight, last.bias) for first, last in convolutions],
            [first.dilation[0] for first, _ in convolutions],
            dropout=rate,
            training=True,
            causal=causal,
            lengths=lengths,
            mask=mask,
        )
    return x


def _settings(layer: DilatedResidualLayer) -> tuple[float, bool, int]:
    dropout, convolution = layer.dropout, layer.conv_dilated
    return dropout.p if dropout.training else 0.0, convolution.causal, convolution.kernel_size[0]
