"""A running average of the weights, which predicts in their place."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# Step n weighs about n⁷, so the last tenth of the steps has over half of the weight. That holds
# wherever training stops, so a run can go on without a schedule to undo.
POWER = 7


class WeightAverage:
    """The means only ever change in place, since a CUDA graph may hold their addresses."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self.weights = list(weights)
        self.means = [weights.clone() for weights in self.weights]

    def add(self, step: int) -> None:
        """After that step of the run, counted from 1."""
        torch._foreach_lerp_(self.means, self.weights, (POWER + 1) / (POWER + step))

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        """Within the block, the model's parameters are the average, to read or to write."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        means = [weights.clone() for weights in self.weights]
        torch._foreach_copy_(self.weights, self.means)
        torch._foreach_copy_(self.means, means)

    def snapshot(self) -> Callable[[], None]:
        means = [mean.clone() for mean in self.means]

        def go_back() -> None:
            torch._foreach_copy_(self.means, means)

        return go_back
