"""BCN's local barrier pooling, in plain PyTorch on every backend.

A frame's weight is a product of gates along the way to it, so the sum over r frames follows
from sums over r/2. That takes log r steps on tensors of the input's size, and unfolds nothing.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dass_kernels import layout
from dass_kernels.ops import checks
from dass_kernels.reference.padding import real_frames, zero_padding

_OUTSIDE_BARRIER, _EPSILON = 20.0, math.exp(-10)


def barrier_pool(
    x: Tensor, barrier: Tensor, window: int, alpha: float, *, lengths: Tensor | None = None
) -> Tensor:
    """A mean over `window` frames, each weighted by exp(−alpha · the barriers on the way to it).

    `barrier` is (batch, 1, frames). Both ends of the way count, and a frame's own weight is 1.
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
        barrier = torch.where(real_frames(lengths, frames), barrier, _OUTSIDE_BARRIER)
    gates = (-alpha * F.pad(barrier.to(dtype), (radius, radius), value=_OUTSIDE_BARRIER)).exp()
    # A last channel of ones sums the weights themselves.
    values = F.pad(zero_padding(x, lengths).to(dtype), (radius, radius))
    values = F.pad(values, (0, 0, 0, 1), value=1.0)
    sums = values.narrow(2, radius, frames)
    if radius > 0:
        ahead = _sum_ahead(values, gates, radius, frames)
        behind = _sum_ahead(values.flip(2), gates.flip(2), radius, frames).flip(2)
        sums = torch.addcmul(sums, gates.narrow(2, radius, frames), ahead + behind)
    totals, weights = sums.split([channels, 1], 1)
    return layout.arrange_like(zero_padding(totals / (weights + _EPSILON), lengths).to(x.dtype), x)


def _sum_ahead(values: Tensor, gates: Tensor, radius: int, frames: int) -> Tensor:
    """Σ_j values[j] · Π gates[t+1 … j], over the `radius` frames j after each frame t."""
    size = frames + radius - 1
    gate = gates.narrow(2, radius + 1, size)
    # Over runs of `width` frames from each frame: the sum, and the product of the gates.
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
