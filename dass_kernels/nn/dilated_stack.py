"""Stages of dilated layers. Users' pickles name the layers and stages by this module's path."""

from torch import Tensor

from dass_kernels import dispatch
from dass_kernels.gpu.arguments import TILE
from dass_kernels.layout import is_channels_last
from dass_kernels.nn.children import call
from dass_kernels.nn.dilated_conv1d import Projection, bare_1x1
from dass_kernels.nn.layers import DilatedResidualLayer, DilatedStack
from dass_kernels.nn.names import AnyNames, Names, child_names
from dass_kernels.ops.checks import times_mask
from dass_kernels.ops.dilated_conv1d import inner_layout
from dass_kernels.ops.stage import LocalAttention, try_stage
from dass_kernels.reference.activation import Activation
from dass_kernels.torch_internals import refuse_script


@refuse_script
class SingleStageTCN(AnyNames):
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
        activation: What stands in ReLU's place: a name or an `Activation`.
        names: Whose names the 1×1 convolutions have: "asrf", "mstcn" or "tecno".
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
        activation: str | Activation = "relu",
        names: Names = "asrf",
    ) -> None:
        super().__init__()
        dilations = [2**layer for layer in range(n_layers)]
        if first_dilation not in dilations:
            raise ValueError(f"first_dilation must be one of {dilations}, not {first_dilation}")
        first, last = child_names(names)
        self.add_module(first, Projection(in_channel, n_features, dropout=input_dropout))
        self.layers = DilatedStack(
            DilatedResidualLayer(
                dilation,
                n_features,
                n_features,
                kernel_size=kernel_size,
                dropout=dropout,
                causal=causal,
                activation=activation,
                names=names,
            )
            for dilation in dilations[dilations.index(first_dilation) :]
        )
        self.add_module(last, Projection(n_features, n_classes))

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> Tensor:
        logits = self.as_one_op(x, lengths, mask)
        if logits is None:
            projected = call(self.conv_in, x, lengths, channels_last=inner_layout(x))
            logits = self.as_one_op(x, lengths, mask, projected=projected)
        if logits is None:
            logits = self.classify(call(self.layers, projected, lengths, mask), x, lengths)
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
        if not dispatch.is_for_gpu(x) or (classifier := bare_1x1(self.conv_out)) is None:
            return None
        entry, stack = None, self.layers
        if projected is None:
            entry = bare_1x1(self.conv_in)
            if entry is None or entry[0].shape[1] > TILE:
                return None
        layers = stack.as_one_op() if hasattr(stack, "as_one_op") else None
        if layers is None:
            return None
        return try_stage(
            x if projected is None else projected, layers, lengths, mask, softmax=softmax,
            entry=entry, attention=attention, classifier=classifier,
            channels_last=x.dim() == 3 and is_channels_last(x),
        )  # fmt: skip

    def classify(self, features: Tensor, x: Tensor, lengths: Tensor | None) -> Tensor:
        """The logits, in the layout of the stage's input `x`."""
        return call(self.conv_out, features, lengths, channels_last=is_channels_last(x))


class SingleStageModel(SingleStageTCN):
    """`SingleStageTCN` with the constructor and the keys of MS-TCN's and TeCNO's code.

    `module(x, mask=None, lengths=None)` maps (batch, dim, frames) to logits of (batch, num_classes,
    frames).

    Args:
        num_layers: The number of residual layers.
        num_f_maps: The layers' width.
        dim: The input's channels.
        num_classes: The output's channels.
        causal_conv: Whether a frame reads only itself and earlier frames.
        names: Whose names the 1×1 convolutions have: "asrf", "mstcn" or "tecno". The default is
            "tecno" if `causal_conv` is given, since only TeCNO has that argument, and else "mstcn".
    """

    def __init__(
        self,
        num_layers: int,
        num_f_maps: int,
        dim: int,
        num_classes: int,
        causal_conv: bool | None = None,
        *,
        names: Names | None = None,
    ) -> None:
        if names is None:
            names = "mstcn" if causal_conv is None else "tecno"
        super().__init__(
            dim, num_f_maps, num_classes, num_layers, causal=bool(causal_conv), names=names
        )
