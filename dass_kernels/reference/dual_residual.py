from collections.abc import Sequence

import torch
from torch import Tensor

from dass_kernels.reference.activation import RELU, Activation, activate
from dass_kernels.reference.dilated_conv1d import convolve
from dass_kernels.reference.dropout import Drop
from dass_kernels.reference.dropout_add import dropout_add
from dass_kernels.reference.padding import zero_padding

Convolution = tuple[Tensor, Tensor | None]


def dual_residual(
    x: Tensor,
    branches: Sequence[Convolution],
    fusion: Convolution,
    dilations: Sequence[int],
    drop: Drop,
    lengths: Tensor | None,
    causal: bool = False,
    ahead: bool = False,
    activation: Activation = RELU,
) -> Tensor:
    x = zero_padding(x, lengths)
    both = [
        convolve(x, *branch, d, causal, ahead)
        for branch, d in zip(branches, dilations, strict=True)
    ]
    branch = activate(convolve(torch.cat(both, 1), *fusion, 1, False), activation)
    return dropout_add(branch, x, False, drop, lengths)
