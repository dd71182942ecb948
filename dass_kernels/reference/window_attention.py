"""y[t] = Σ_j softmax_j(scale · q[t]·k[j]) · v[j], over a window of keys j for each frame t."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dass_kernels.reference.dropout import keep_mask
from dass_kernels.reference.padding import real_frames, zero_padding

HARD, RELEASED, CORRECTED, SOFT = range(4)
# Longer than any video, yet small enough to add to a frame index in 32 bits.
UNBOUNDED = 2**30 - 64
SOFT_WEIGHT = 1e-6
_CHUNK = 64
_MAX_TAPS, _MAX_TAP_WIDTH = 16, 512

# drop(weights, queries, keys) applies dropout. The last two are each weight's frames.
_Drop = Callable[[Tensor, Tensor, Tensor], Tensor]


class Window(NamedTuple):
    """The keys that each query may attend to.

    For a frame t whose block starts at s, the candidate keys are s − before to s + after − 1. The
    HARD mask leaves candidates outside the video out of the softmax.

    ASFormer's masks are soft: a hidden candidate adds no value, but stays in the softmax with a
    millionth of its weight. RELEASED hides the last candidate, and CORRECTED hides all but t −
    before to t + before − 1. Both hide the zero keys outside the video, and SOFT hides only those.

    With a dilation, all this holds within each class of frames that are equal modulo the dilation.
    """

    block: int
    before: int
    after: int
    mask: int

    def has_few_taps(self, width: int) -> bool:
        """Whether the GPU's kernels visit it one tap at a time, for this many channels."""
        return self.block == 1 and self.before + self.after <= _MAX_TAPS and width <= _MAX_TAP_WIDTH


def key_biases(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The term that a soft mask adds to each key's score. It is zero where the mask is one."""
    weights = mask.to(torch.promote_types(dtype, torch.float32)) + SOFT_WEIGHT
    return (weights / (1 + SOFT_WEIGHT)).log().contiguous()


def hard_biases(mask: Tensor) -> Tensor:
    """The same for a boolean mask, which leaves keys out of the softmax."""
    return mask.to(torch.float32).log().contiguous()


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Window,
    scale: float,
    lengths: Tensor | None,
    biases: Tensor | None = None,
    dilation: int = 1,
    rate: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    """Given a seed, the weights have the fused backends' dropout, with a key as a channel."""
    if q.numel() == 0:
        return v + (q * k).sum(1, keepdim=True)
    q, k, v = (zero_padding(tensor, lengths) for tensor in (q, k, v))
    videos, _, frames = q.shape

    def drop(weights: Tensor, t: Tensor, j: Tensor) -> Tensor:
        if rate == 0 or seed is None:
            return F.dropout(weights, rate) if rate else weights
        kept = keep_mask(int(seed), 0, (videos, frames, frames), rate).to(weights.device)
        index = torch.arange(len(weights), device=weights.device)[:, None, None, None]
        t, j = ((u * dilation + index % dilation).clamp(0, frames - 1) for u in (t, j))
        return weights * kept[index // dilation, j, t] / ((1 - rate) or 1)

    own = lengths
    if dilation > 1:
        q, k, v = (_by_class(u, dilation) for u in (q, k, v))
        biases = None if biases is None else _by_class(biases, dilation)
        own = q.new_full((videos,), frames, dtype=torch.int64) if own is None else own
        firsts = torch.arange(dilation, device=q.device)
        own = ((own.clamp(0, frames)[:, None] - firsts + dilation - 1) // dilation).flatten()
    if window.before == UNBOUNDED and biases is None and rate == 0:
        y = _whole_video(q, k, v, window, scale, own)
    else:
        y = _in_chunks(q, k, v, window, scale, own, biases, drop)
    if dilation > 1:
        y = y.unflatten(0, (videos, dilation)).permute(0, 2, 3, 1).flatten(2)[:, :, :frames]
    return zero_padding(y, lengths)


def _by_class(u: Tensor, dilation: int) -> Tensor:
    """Makes a video of each class of frames that are equal modulo the dilation."""
    padded = F.pad(u, (0, -u.shape[2] % dilation))
    return torch.unflatten(padded, 2, (-1, dilation)).permute(0, 3, 1, 2).flatten(0, 1)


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
    drop: _Drop,
) -> Tensor:
    """Scores each chunk of queries against all its candidate keys in one matrix product."""
    frames = q.shape[2]
    size = _CHUNK if window.block == 1 else window.block
    if window.before == UNBOUNDED:
        window = Window(1, frames, min(window.after, frames), HARD)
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
    start = t if window.block == 1 else starts
    near = (j >= start - window.before) & (j < start + window.after)
    if window.mask == HARD:
        seen = seen & near
        if biases is not None:
            seen = seen & (candidates(biases).mT > -torch.inf)
        # A padding frame, or one with no key, sees itself, so that its softmax is not empty.
        alone = t >= length if biases is None else ~seen.any(3, keepdim=True)
        weights = torch.where(seen | (j == t) & alone, scores, -torch.inf).softmax(3)
        weights = weights if biases is None else weights * seen
    else:
        if window.mask == RELEASED:
            seen = seen & (j < starts + window.after - 1)
        elif window.mask == CORRECTED:
            seen = seen & (j >= t - window.before) & (j < t + window.before)
        bias = (seen.to(torch.promote_types(scores.dtype, torch.float32)) + SOFT_WEIGHT).log()
        if biases is not None:
            bias = bias + torch.where(seen, candidates(biases).mT, 0)
        if window.block == 1:
            bias = torch.where(near, bias, -torch.inf)
        weights = ((scores + bias).softmax(3) * seen).to(scores.dtype)
    return (drop(weights, t, j) @ candidates(v)).flatten(1, 2).narrow(1, 0, frames).mT
