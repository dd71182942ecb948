"""s[l] = scale · Σ_c Σ_t x[c,t] · x[c,t+l],  a = softmax(s),  y = ½ (x + Σ_l a[l] · x[t+l]).

Both sums use the FFT, which is the fastest form in plain PyTorch and needs no unfolding. An
exported model uses matrix products instead, because every runtime is good at those.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dass_kernels.reference.padding import zero_padding


def ltam(x: Tensor, radius: int, scale: float, per_frame: bool, lengths: Tensor | None) -> Tensor:
    """With `per_frame`, `scale` is divided by each video's number of frames."""
    if x.numel() == 0:
        return x.clone()
    frames = x.shape[2]
    u = zero_padding(x, lengths).to(torch.promote_types(x.dtype, torch.float32))
    form = _Blocks(u, radius) if torch.compiler.is_exporting() else Spectrum(u, radius)
    scores = scale * form.correlation()
    if per_frame:
        scores = scores / (frames if lengths is None else lengths.clamp(1, frames)[:, None])
    weights = torch.cat([scores[:, 1:].flip(1), scores], 1).softmax(1).to(u.dtype)
    return zero_padding((u + form.filtered(weights)) / 2, lengths).to(x.dtype)


class Spectrum:
    """LTAM's two sums by the FFT. `filtered` takes symmetric weights, (videos, lags)."""

    def __init__(self, u: Tensor, radius: int) -> None:
        self.radius, self.frames = radius, u.shape[2]
        # Long enough that no lag wraps around, and with a large even factor, for speed.
        self.size = (self.frames + 2 * radius + 255) // 256 * 256
        self.spectrum = torch.fft.rfft(u, self.size)

    def correlation(self) -> Tensor:
        """The autocorrelation at lags 0 to the radius, as (videos, radius + 1)."""
        power = torch.view_as_real(self.spectrum).square().sum(1).sum(-1)
        sums: Tensor = torch.fft.irfft(power, self.size)[:, : self.radius + 1]
        return sums

    def filtered(self, weights: Tensor) -> Tensor:
        response = torch.fft.rfft(F.pad(weights, (0, self.size - weights.shape[1])))
        product: Tensor = torch.fft.irfft(self.spectrum * response[:, None], self.size)
        return product.narrow(2, self.radius, self.frames)


class _Blocks:
    """LTAM's two sums as matrix products, for export.

    A block is as long as the radius, so each block reads only itself and its two neighbours.
    """

    def __init__(self, u: Tensor, radius: int) -> None:
        self.size, self.radius, self.frames = max(radius, 1), radius, u.shape[2]
        # An exported graph is valid for one block or for several, so always make several.
        count = self.frames // self.size + 2
        padded = F.pad(u, (self.size, (count + 1) * self.size - self.frames))
        blocks = padded.unflatten(2, (count + 2, self.size))
        self.around = torch.cat([blocks.narrow(2, first, count) for first in range(3)], 3)
        self.places = torch.arange(self.size, device=u.device)

    def correlation(self) -> Tensor:
        later = self.around[..., self.size :]
        products = (later[..., : self.size].mT @ later).sum(1)
        ahead = self.places[:, None] + torch.arange(self.radius + 1, device=later.device)
        return products.gather(2, ahead.expand(len(products), -1, -1)).sum(1)

    def filtered(self, weights: Tensor) -> Tensor:
        lags = torch.arange(3 * self.size, device=weights.device)[:, None] - self.places
        margin = 2 * self.size - self.radius
        band = F.pad(weights, (margin, margin))[:, lags + self.size]
        return (self.around @ band[:, None]).flatten(2).narrow(2, 0, self.frames)
