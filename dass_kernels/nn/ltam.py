from torch import Tensor, nn

from dass_kernels.ops.ltam import Scale, ltam


class SelfLocalAttention(nn.Module):
    """LTAM. It has no parameters, and so takes any width."""

    def __init__(self, n_features: int, win_size: int = 151, *, scale: Scale = None) -> None:
        super().__init__()
        self.n_features = n_features
        self.win_size = win_size
        self.scale: Scale = scale

    def forward(self, x: Tensor, *, lengths: Tensor | None = None) -> Tensor:
        return ltam(x, self.win_size, scale=self.scale, lengths=lengths)

    def extra_repr(self) -> str:
        return f"{self.n_features}, win_size={self.win_size}, scale={self.scale!r}"
