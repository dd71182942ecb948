from torch import Tensor, nn

from dass_kernels.ops.ltam import Scale, ltam
from dass_kernels.torch_internals import refuse_script


@refuse_script
class SelfLocalAttention(nn.Module):
    """Local temporal attention (LTAM), as `dass_kernels.ltam` computes it. It has no parameters.

    `module(x, lengths=None)` takes and returns (batch, channels, frames).

    Args:
        n_features: Only stored. The input may have any number of channels.
        win_size: The window in frames, an odd number.
        scale: The factor on the scores: a number, None for 1 / (64 · win_size), or "mean" for
            1 / (channels · frames).
    """

    def __init__(self, n_features: int, win_size: int = 151, *, scale: Scale = None) -> None:
        super().__init__()
        self.n_features = n_features
        self.win_size = win_size
        self.scale: Scale = scale

    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        return ltam(x, self.win_size, scale=self.scale, lengths=lengths)

    def extra_repr(self) -> str:
        return f"{self.n_features}, win_size={self.win_size}, scale={self.scale!r}"
