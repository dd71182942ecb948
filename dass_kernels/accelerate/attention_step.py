"""The function that a rewritten graph calls in place of attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from dass_kernels import layout
from dass_kernels.accelerate.steps import Rate, current_rate
from dass_kernels.ops.window_attention import Blocks, window_attention


class AttentionForm(NamedTuple):
    """The options of `window_attention`, and what the host does around it."""

    window: int | None = None
    causal: bool = False
    blocks: Blocks | None = None
    overlap: tuple[int, int] | None = None
    dilation: int = 1
    soft: bool = False
    scale: float | None = None
    heads: int = 1
    # For a hard mask, the comparison that is true of a visible key's entry: "ne", "gt" or "eq".
    visible: str | None = None
    # Whether a hidden frame's own result is zero.
    hides_queries: bool = False


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    rate: Rate,
    form: AttentionForm,
    channels_last: bool = False,
) -> Tensor:
    videos, heads = v.shape[0], form.heads
    if mask is not None:
        mask = mask[:, None] if mask.dim() == 2 else mask[:, :1]
        if form.visible is not None and mask.dtype != torch.bool:
            mask = getattr(mask, form.visible)(int(form.visible == "eq"))
    if heads > 1:
        q, k, v = (u.unflatten(1, (heads, -1)).flatten(0, 1) for u in (q, k, v))
        mask = None if mask is None else mask.repeat_interleave(heads, 0)
    y = window_attention(
        q, k, v, form.window, causal=form.causal, blocks=form.blocks, overlap=form.overlap,
        dilation=form.dilation, soft=form.soft, scale=form.scale, dropout=current_rate(rate),
        training=True, mask=mask,
    )  # fmt: skip
    if mask is not None and form.hides_queries:
        y = y * mask
    if heads > 1:
        y = y.unflatten(0, (videos, heads)).flatten(1, 2)
    return layout.arrange(y, channels_last)
