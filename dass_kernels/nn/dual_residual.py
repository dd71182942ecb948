from typing import Any

import torch
from torch import Tensor, nn

from dass_kernels.nn.children import call
from dass_kernels.nn.dilated_conv1d import DilatedConv1d, Projection
from dass_kernels.ops.checks import times_mask
from dass_kernels.ops.dropout_add import dropout_add
from dass_kernels.ops.dual_residual import dual_residual
from dass_kernels.reference.activation import RELU, Activation, activate, checked_activation
from dass_kernels.torch_internals import CHILDREN, bare_weights, has_global_hooks, refuse_script

_CHILDREN = ("conv_dilated_1", "conv_dilated_2", "conv_fusion", "dropout")
_KINDS = (DilatedConv1d, DilatedConv1d, Projection, nn.Dropout)


@refuse_script
class DualDilatedLayer(nn.Module):
    """MS-TCN++'s layer: x + dropout(relu(conv_fusion(cat(conv_dilated_1(x), conv_dilated_2(x))))).

    `module(x, mask=None, lengths=None)` takes and returns (batch, channels, frames). The first row
    of `mask`, which is (batch, rows, frames), multiplies the result.

    Args:
        dilation_1: The dilation of the first three-tap convolution.
        dilation_2: The dilation of the second.
        channels: The layer's width.
        dropout: The dropout probability in training.
        activation: What stands in ReLU's place: a name or an `Activation`.
    """

    # Modules that were pickled without an activation find this one.
    activation = RELU

    def __init__(
        self,
        dilation_1: int,
        dilation_2: int,
        channels: int,
        *,
        dropout: float = 0.5,
        activation: str | Activation = "relu",
    ) -> None:
        super().__init__()
        self.conv_dilated_1 = DilatedConv1d(channels, channels, 3, dilation_1)
        self.conv_dilated_2 = DilatedConv1d(channels, channels, 3, dilation_2)
        self.conv_fusion = Projection(2 * channels, channels)
        self.dropout = nn.Dropout(dropout)
        self.activation = checked_activation(activation)

    def weights(self) -> list[Any] | None:
        """The weights and biases for one op, or None if the children must be called."""
        children = [self.__dict__[CHILDREN][name] for name in _CHILDREN]
        first, second, fusion, _ = children
        weights = None if has_global_hooks() else bare_weights(children, _KINDS)
        if weights is None or first.causal or second.causal or fusion.dropout:
            return None
        return weights if first.kernel_size == second.kernel_size == (3,) else None

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, lengths: Tensor | None = None
    ) -> Tensor:
        first, second, dropout = self.conv_dilated_1, self.conv_dilated_2, self.dropout
        if (weights := self.weights()) is None:
            both = torch.cat([call(first, x, lengths), call(second, x, lengths)], 1)
            fused = call(self.conv_fusion, both, lengths)
            branch = call(dropout, activate(fused, checked_activation(self.activation)), lengths)
            return times_mask(dropout_add(x, branch, lengths=lengths), mask)
        w1, b1, w2, b2, w_fusion, b_fusion = weights
        return dual_residual(
            x, w1, b1, w2, b2, w_fusion, b_fusion, (first.dilation[0], second.dilation[0]),
            dropout=dropout.p, training=dropout.training, activation=self.activation,
            lengths=lengths, mask=mask,
        )  # fmt: skip
