import torch
from torch import Tensor


def frame_counts(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Each video's number of frames, on the device of `x`."""
    if lengths is None:
        return torch.full((x.shape[0],), x.shape[2], device=x.device)
    return lengths.to(x.device)


def real_frames(lengths: Tensor, frames: int) -> Tensor:
    """(batch, 1, frames), true on each video's own frames."""
    return torch.arange(frames, device=lengths.device) < lengths[:, None, None]


def zero_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return x
    # A multiplication would let NaN in the padding through.
    return torch.where(real_frames(lengths.to(x.device), x.shape[2]), x, 0)
