"""A product of two matrices, as a 1×1 convolution where that is faster than torch's."""

import torch.nn.functional as F
from torch import Tensor

from dass_kernels import dispatch
from dass_kernels.ops.dilated_conv1d import projection

# With fewer multiply-adds, the kernel's call costs more than it saves.
_FEWEST_PRODUCTS = 2**22


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for (rows, in) and (out, in). On AMD's CPUs, torch's takes up to twice as long."""
    if dispatch.select(x) != "cpu" or x.numel() * len(weight) < _FEWEST_PRODUCTS:
        return F.linear(x, weight, bias)
    # The kernel packs a weight but reads frames in place, so the larger matrix gives the frames.
    if len(x) >= len(weight):
        return projection(x.T[None], weight[..., None], bias, channels_last=True).squeeze(0).T
    y = projection(weight.T[None], x[..., None], None, channels_last=False).squeeze(0)
    return y if bias is None else y + bias.to(y.dtype)
