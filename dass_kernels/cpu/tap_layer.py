from torch import Tensor

from dass_kernels.arguments import Taps
from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, batch, view
from dass_kernels.reference.instance_norm import EPSILON


def forward(
    x: Tensor, parameters: list[Tensor], share: Tensor | None, lengths: Tensor | None, dilation: int
) -> Tensor:
    x, share = x.contiguous(), None if share is None else share.contiguous()
    dense = [parameter.contiguous() for parameter in parameters]
    y, log_sums = x.new_empty(x.shape), x.new_empty(x.shape[::2])
    # From the number of frames on, any dilation leaves each frame alone.
    taps = Taps.of(dense[0].shape[2], min(dilation, x.shape[2]), False)
    native.tap_layer(
        batch(x, lengths), x.shape[1], taps, EPSILON, list(map(address, dense)),
        address(log_sums), view(x), view(share), view(y),
    )  # fmt: skip
    return y
