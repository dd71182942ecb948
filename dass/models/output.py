from typing import NamedTuple

from torch import Tensor


class Output(NamedTuple):
    """What every model returns, in training and in evaluation."""

    stages: list[Tensor]  # logits (batch, classes, frames), zero in the padding
    lengths: Tensor | None = None

    @property
    def logits(self) -> Tensor:
        return self.stages[-1]
