from torch import Tensor, nn

from dass_kernels.nn.dilated_conv1d import DilatedConv1d, Projection
from dass_kernels.ops.checks import times_mask
from dass_kernels.ops.dual_residual import dual_residual


class DualDilatedLayer(nn.Module):
    """MS-TCN++'s layer: x + dropout(relu(conv_fusion(cat(conv_dilated_1(x), conv_dilated_2(x))))).

    `module(x, mask=None, lengths=None)` takes and returns (batch, channels, frames). The first row
    of `mask`, which is (batch, rows, frames), multiplies the result.

    Args:
        dilation_1: The dilation of the first three-tap convolution.
        dilation_2: The dilation of the second.
        channels: The layer's width.
        dropout: The dropout probability in training.
    """

    def __init__(
        self, dilation_1: int, dilation_2: int, channels: int, *, dropout: float = 0.5
    ) -> None:
        super().__init__()
        self.conv_dilated_1 = DilatedConv1d(channels, channels, 3, dilation_1)
        self.conv_dilated_2 = DilatedConv1d(channels, channels, 3, dilation_2)
        self.conv_fusion = Projection(2 * channels, channels)
        # This module is never called. It holds the rate and the mode where other code expects them.
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> Tensor:
        first, second, fusion = self.conv_dilated_1, self.conv_dilated_2, self.conv_fusion
        y = dual_residual(
            x,
            first.weight,
            first.bias,
            second.weight,
            second.bias,
            fusion.weight,
            fusion.bias,
            (first.dilation[0], second.dilation[0]),
            dropout=self.dropout.p,
            training=self.dropout.training,
            lengths=lengths,
        )
        return times_mask(y, mask)
