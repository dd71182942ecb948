"""Which frames a convolution reads, as every fused backend takes it."""

from typing import NamedTuple


class Taps(NamedTuple):
    """Tap k of frame t reads frame t + first + k·step. The outer two lie `spread` further out."""

    size: int
    first: int
    step: int
    spread: int = 0

    @staticmethod
    def of(kernel_size: int, dilation: int, causal: bool, spread: int = 0) -> "Taps":
        reach = (kernel_size - 1) * dilation
        return Taps(kernel_size, -reach if causal else -reach // 2, dilation, spread)

    def negated(self) -> "Taps":
        """The taps that carry a gradient back to the input."""
        return Taps(self.size, -self.first, -self.step, -self.spread)
