"""y[t] = Σ_j softmax_j(scale · q[t]·k[j]) · v[j], over a window of keys j for each frame t."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dass_kernels.reference.padding import real_frames, zero_padding

HARD, RELEASED, CORRECTED = range(3)
# Longer than any video, yet small enough to add to a frame index in 32 bits.
UNBOUNDED = 2**30 - 64
SOFT_WEIGHT = 1e-6
_CHUNK = 64


class Window(NamedTuple):
    """The keys that each query may attend to.

    For a frame t whose block starts at s, the candidate keys are s − before to s + after − 1. The
    HARD mask leaves candidates outside the video out of the softmax.

    ASFormer's masks are soft: a hidden candidate adds no value, but stays in the softmax with a
    millionth of its weight. RELEASED hides the last candidate, and CORRECTED hides all but t −
    before to t + before − 1. Both hide the zero keys outside the video.
    """

    block: int
    before: int
    after: int
    mask: int


def key_biases(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The term that a soft mask adds to each key's score. It is zero where the mask is one."""
    weights = mask.to(torch.promote_types(dtype, torch.float32)) + SOFT_WEIGHT
    return (weights / (1 + SOFT_WEIGHT)).log().contiguous()


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Window,
    scale: float,
    lengths: Tensor | None,
    biases: Tensor | None = None,
) -> Tensor:
    if q.numel() == 0:
        return v + (q * k).sum(1, keepdim=True)
    q, k, v = (zero_padding(tensor, lengths) for tensor in (q, k, v))
    if window.before == UNBOUNDED:
        return zero_padding(_whole_video(q, k, v, window, scale, lengths), lengths)
    return zero_padding(_in_chunks(q, k, v, window, scale, lengths, biases), lengths)


def _whole_video(
    q: Tensor, k: Tensor, v: Tensor, window: Window, scale: float, lengths: Tensor | None
) -> Tensor:
    # torch falls back to a T×T tensor unless the three have one aligned, contiguous width.
    width = (max(q.shape[1], v.shape[1]) + 7) // 8 * 8
    heads = [F.pad(u.mT, (0, width - u.shape[1])).contiguous()[:, None] for u in (q, k, v)]
    causal, keys = window.after == 1, None
    if lengths is not None and not causal:
        keys = real_frames(lengths.clamp(min=1), q.shape[2])[:, None]
    y = F.scaled_dot_product_attention(
        heads[0], heads[1], heads[2], keys, is_causal=causal, scale=scale
    )
    return y[:, 0, :, : v.shape[1]].mT


def _in_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Window,
    scale: float,
    lengths: Tensor | None,
    biases: Tensor | None,
) -> Tensor:
    """Scores each chunk of queries against all its candidate keys in one matrix product."""
    frames = q.shape[2]
    size = _CHUNK if window.mask == HARD else window.block
    span = size - window.block + window.before + window.after
    # An exported graph is valid for one chunk or for several, so an export always makes several.
    chunks = frames // size + 2 if torch.compiler.is_exporting() else (frames + size - 1) // size
    spare = chunks * size - frames

    def candidates(u: Tensor) -> Tensor:
        """(videos, chunks, span, channels)"""
        padded = F.pad(u, (window.before, spare + window.after - window.block))
        return padded.unfold(2, span, size).permute(0, 2, 3, 1)

    starts = size * torch.arange(chunks, device=q.device)[:, None, None]
    t = starts + torch.arange(size, device=q.device)[:, None]
    j = starts + torch.arange(span, device=q.device) - window.before
    length = frames if lengths is None else lengths[:, None, None, None].clamp(max=frames)
    seen = (j >= 0) & (j < length)
    queries = F.pad(q, (0, spare)).unflatten(2, (chunks, size)).permute(0, 2, 3, 1)
    scores = (scale * queries) @ candidates(k).mT
    if window.mask == HARD:
        # A padding frame sees itself, so that its softmax is not empty.
        seen = seen & (j >= t - window.before) & (j < t + window.after) | (j == t)
        weights = torch.where(seen, scores, -torch.inf).softmax(3)
    else:
        if window.mask == RELEASED:
            seen = seen & (j < starts + window.after - 1)
        else:
            seen = seen & (j >= t - window.before) & (j < t + window.before)
        bias = (seen.to(torch.promote_types(scores.dtype, torch.float32)) + SOFT_WEIGHT).log()
        if biases is not None:
            bias = bias + torch.where(seen, candidates(biases).mT, 0)
        weights = ((scores + bias).softmax(3) * seen).to(scores.dtype)
    return (weights @ candidates(v)).flatten(1, 2).narrow(1, 0, frames).mT
