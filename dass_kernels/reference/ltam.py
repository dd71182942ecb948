"""s[l] = scale · Σ_c Σ_t x[c,t] · x[c,t+l],  a = softmax(s),  y = ½ (x + Σ_l a[l] · x[t+l]).

Both sums go through the FFT, the fastest plain form and one that unfolds nothing.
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
    # Long enough that no lag wraps around, and with a large even factor, for speed.
    size = (frames + 2 * radius + 255) // 256 * 256
    spectrum = torch.fft.rfft(u, size)
    power = torch.view_as_real(spectrum).square().sum(1).sum(-1)
    scores = scale * torch.fft.irfft(power, size)[:, : radius + 1]
    if per_frame:
        scores = scores / (frames if lengths is None else lengths.clamp(1, frames)[:, None])
    weights = torch.cat([scores[:, 1:].flip(1), scores], 1).softmax(1).to(u.dtype)
    response = torch.fft.rfft(F.pad(weights, (0, size - 2 * radius - 1)))
    filtered = torch.fft.irfft(spectrum * response[:, None], size).narrow(2, radius, frames)
    return zero_padding((u + filtered) / 2, lengths).to(x.dtype)
