import torch.nn.functional as F
from torch import Tensor

from dass_kernels.reference.dropout import Drop
from dass_kernels.reference.padding import zero_padding


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, causal: bool, ahead: bool = False
) -> Tensor:
    """A convolution whose zero padding keeps the number of frames."""
    if x.shape[2] == 0:
        # torch refuses a tensor without frames.
        return convolve(F.pad(x, (0, 1)), weight, bias, dilation, causal, ahead)[:, :, :0]
    reach = (weight.shape[2] - 1) * dilation
    if causal or ahead:
        return F.conv1d(
            F.pad(x, (0, reach) if ahead else (reach, 0)), weight, bias, dilation=dilation
        )
    return F.conv1d(x, weight, bias, padding=reach // 2, dilation=dilation)


def dilated_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int,
    causal: bool,
    drop: Drop,
    lengths: Tensor | None,
) -> Tensor:
    x = drop(zero_padding(x, lengths), 0)
    return zero_padding(convolve(x, weight, bias, dilation, causal), lengths)
