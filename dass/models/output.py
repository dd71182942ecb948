from typing import NamedTuple

from torch import Tensor


class Output(NamedTuple):
    """What every model returns, in training and in evaluation."""

    stages: list[Tensor]  # logits (batch, classes, frames), zero in the padding
    lengths: Tensor | None = None
    boundaries: tuple[Tensor, ...] = ()  # logits (batch, 1, frames), from ASRF and BCN
    inputs: Tensor | None = None  # the features, where the loss or the decoding reads them

    @property
    def logits(self) -> Tensor:
        return self.stages[-1]

    def alone(self, video: int, length: int) -> "Output":
        """One video without its padding, as a batch of one."""
        own = (slice(video, video + 1), slice(None), slice(length))
        return Output(
            [logits[own] for logits in self.stages],
            None,
            tuple(logits[own] for logits in self.boundaries),
            None if self.inputs is None else self.inputs[own],
        )
