from torch import Tensor

from dass_kernels.reference.dropout import Drop
from dass_kernels.reference.padding import zero_padding


def dropout_add(
    x: Tensor, residual: Tensor | None, relu: bool, drop: Drop, lengths: Tensor | None
) -> Tensor:
    branch = drop(x.relu() if relu else x, 0)
    return zero_padding(branch if residual is None else residual + branch, lengths)
