from torch import Tensor, nn

from dass_kernels.ops.dilated_conv1d import dilated_conv1d, projection


class DilatedConv1d(nn.Conv1d):
    """An `nn.Conv1d` that keeps the number of frames."""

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


class Projection(nn.Conv1d):
    """A 1×1 convolution that, in training, first applies dropout to its input."""

    def __init__(
        self, in_channels: int, out_channels: int, *, dropout: float = 0.0, bias: bool = True
    ) -> None:
        super().__init__(in_channels, out_channels, 1, bias=bias)
        self.dropout = dropout

    def forward(
        self, input: Tensor, *, lengths: Tensor | None = None, channels_last: bool | None = None
    ) -> Tensor:
        return projection(
            input,
            self.weight,
            self.bias,
            dropout=self.dropout,
            training=self.training,
            lengths=lengths,
            channels_last=channels_last,
        )
