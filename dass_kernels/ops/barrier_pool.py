"""BCN's local barrier pooling, in plain PyTorch on every backend.

A neighbour's weight is the product of the gates between it and the centre, so the sum over r frames
follows from two sums over r/2. That takes log r steps on tensors of the input's size, with no
unfolding.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dass_kernels import layout
from dass_kernels.ops import checks
from dass_kernels.reference.padding import real_frames, zero_padding

OUTSIDE_BARRIER, EPSILON = 20.0, math.exp(-10)


def barrier_pool(
    x: Tensor, barrier: Tensor, window: int, alpha: float, *, lengths: Tensor | None = None
) -> Tensor:
    """BCN's local barrier pooling: a weighted mean over a window, which fades at boundaries.

    In the mean for frame t, frame j has the weight exp(−alpha · s), where s is the sum of `barrier`
    from t to j, both included. Frame t itself has the weight 1.

    Args:
        x: (batch, channels, frames).
        barrier: (batch, 1, frames), the strength of the boundary at each frame.
        window: The window in frames, an odd number.
        alpha: How steeply a barrier lowers the weights.
        lengths: (batch,) integers, each video's number of frames. Padding comes out zero.

    Returns:
        (batch, channels, frames), in the memory layout of `x`.
    """
    checks.check_input(x)
    lengths = checks.checked_lengths(lengths, x)
    videos, channels, frames = x.shape
    if barrier.shape != (videos, 1, frames):
        raise ValueError(
            f"barrier must have shape {(videos, 1, frames)}, not {tuple(barrier.shape)}"
        )
    checks.check_centred_window(window)

    radius, dtype = window // 2, torch.promote_types(x.dtype, torch.float32)
    if lengths is not None:
        barrier = torch.where(real_frames(lengths, frames), barrier, OUTSIDE_BARRIER)
    gates = (-alpha * F.pad(barrier.to(dtype), (radius, radius), value=OUTSIDE_BARRIER)).exp()
    # An extra channel of ones yields the sum of the weights.
    values = F.pad(zero_padding(x, lengths).to(dtype), (radius, radius))
    values = F.pad(values, (0, 0, 0, 1), value=1.0)
    sums = values.narrow(2, radius, frames)
    if radius > 0:
        ahead = _sum_ahead(values, gates, radius, frames)
        behind = _sum_ahead(values.flip(2), gates.flip(2), radius, frames).flip(2)
        sums = torch.addcmul(sums, gates.narrow(2, radius, frames), ahead + behind)
    totals, weights = sums.split([channels, 1], 1)
    return layout.arrange_like(zero_padding(totals / (weights + EPSILON), lengths).to(x.dtype), x)


def _sum_ahead(values: Tensor, gates: Tensor, radius: int, frames: int) -> Tensor:
    """Σ_j values[j] · Π gates[t+1 … j], over the `radius` frames j after each frame t."""
    size = frames + radius - 1
    gate = gates.narrow(2, radius + 1, size)
    # `run` and `run_gate` are the weighted sum and the gates' product over the next `width` frames.
    run, run_gate, width = gate * values.narrow(2, radius + 1, size), gate, 1
    total, total_gate, done = torch.zeros_like(run[:, :, :1]), torch.ones_like(gate[:, :, :1]), 0
    while True:
        if radius & width:
            total = torch.addcmul(total, total_gate, run.narrow(2, done, frames))
            total_gate, done = total_gate * run_gate.narrow(2, done, frames), done + width
        if done == radius:
            return total
        near, size = run_gate.narrow(2, 0, size - width), size - width
        run = torch.addcmul(run.narrow(2, 0, size), near, run.narrow(2, width, size))
        run_gate, width = near * run_gate.narrow(2, width, size), 2 * width
