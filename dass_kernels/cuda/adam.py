from collections.abc import Sequence

from torch import Tensor

from dass_kernels import cuda
from dass_kernels.cuda.arguments import address, queue


def step(
    state: Sequence[Tensor], options: Sequence[float], mean: Tensor | None, power: float
) -> None:
    addresses = list(map(address, state))
    cuda.native().adam(queue(state[0]), state[0].numel(), addresses, *options, address(mean), power)
