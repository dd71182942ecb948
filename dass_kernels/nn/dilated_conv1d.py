from torch import Tensor, nn

from dass_kernels.ops.dilated_conv1d import dilated_conv1d, projection
from dass_kernels.torch_internals import bare_weights, has_global_hooks, refuse_script


@refuse_script
class DilatedConv1d(nn.Conv1d):
    """An `nn.Conv1d` that zero-pads its input to keep the number of frames.

    `module(x, lengths=None)` maps (batch, in_channels, frames) to (batch, out_channels, frames).

    Args:
        in_channels: The input's channels.
        out_channels: The output's channels.
        kernel_size: The number of taps. It must be odd unless `causal`.
        dilation: The distance between taps, in frames.
        causal: Whether a frame reads only itself and earlier frames.
        bias: Whether to learn a bias.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        dilation: int = 1,
        *,
        causal: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, dilation=dilation, bias=bias)
        self.causal = causal

    def forward(self, input: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        return dilated_conv1d(
            input, self.weight, self.bias, self.dilation[0], causal=self.causal, lengths=lengths
        )


@refuse_script
class Projection(nn.Conv1d):
    """A 1×1 convolution that, in training, first applies dropout to its input.

    `module(x, lengths=None, channels_last=None, drop=True)` maps (batch, in_channels, frames) to
    (batch, out_channels, frames). `channels_last` chooses the result's memory layout, and
    `drop=False` leaves out the dropout.

    Args:
        in_channels: The input's channels.
        out_channels: The output's channels.
        dropout: The probability of dropping an element of the input.
        bias: Whether to learn a bias.
    """

    def __init__(
        self, in_channels: int, out_channels: int, *, dropout: float = 0.0, bias: bool = True
    ) -> None:
        super().__init__(in_channels, out_channels, 1, bias=bias)
        self.dropout = dropout

    def forward(
        self,
        input: Tensor,
        *,
        lengths: Tensor | None = None,
        channels_last: bool | None = None,
        drop: bool = True,
    ) -> Tensor:
        return projection(
            input,
            self.weight,
            self.bias,
            dropout=self.dropout,
            training=self.training and drop,
            lengths=lengths,
            channels_last=channels_last,
        )


def bare_1x1(module: nn.Module) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of a `Projection`, or None if a call would do more than apply them."""
    weights = None if has_global_hooks() else bare_weights([module], [Projection])
    if weights is None or (module.training and module.dropout):
        return None
    return weights[0], weights[1]
