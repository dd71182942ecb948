import torch
from torch import Tensor

from dass_kernels.reference.padding import zero_padding

EPSILON = 1e-5


def instance_norm(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Normalises each channel over each video's own frames. The padding of `x` must be zero."""
    if lengths is None:
        # Unlike torch's instance norm, group norm accepts a video of one frame.
        return torch.group_norm(x, x.shape[1], eps=EPSILON)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    counts = lengths.to(x.device).clamp(min=1)[:, None, None]
    centred = zero_padding(wide - wide.sum(2, keepdim=True) / counts, lengths)
    variance = centred.square().sum(2, keepdim=True) / counts
    return (centred * (variance + EPSILON).rsqrt()).to(x.dtype)
