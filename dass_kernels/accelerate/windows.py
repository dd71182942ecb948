"""Finds the options with which `window_attention` computes what a region does.

The frames that a result depends on give the window, and constant queries and keys give the scale.
Each remaining choice is then tried.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from dass_kernels.accelerate import graphs
from dass_kernels.accelerate.attention_step import AttentionForm, attend
from dass_kernels.accelerate.errors import NeedsFrames
from dass_kernels.accelerate.graphs import kind, shape, value
from dass_kernels.accelerate.regions import (
    DROPOUT_FACTOR,
    Attending,
    Source,
    as_video,
    is_close,
    projection_of,
)
from dass_kernels.guards.refusals import Refusal

_MAX_HEADS = 16
# Attention over all frames is taken for that once it is seen on this many, to bound the memory.
_MAX_DENSE_FRAMES = 600
# Real keys then score about as low as a soft mask's hidden ones, which tells soft from hard.
_LOWERING = 14
# A hidden key's score must be that of ASFormer's soft mask, or too low ever to count.
_SOFT_SCORE, _HARD_SCORE = -15, -1e4
_SOFT_ENTRIES, _HARD_ENTRIES = (0, 0.5, 1, 1, 1), (0, 0, 1, 1, 1, 0.01, 2, -1)


def count_keys(softmax: Node) -> int:
    dim = graphs.arguments(softmax, input=None, dim=None)["dim"]
    # Without a `dim`, use torch's implicit choice.
    return shape(softmax)[int(len(shape(softmax)) not in (1, 3)) if dim is None else dim]


def find_form(region: Attending, largest: int) -> tuple[AttentionForm, list[Source]]:
    """The form, and the queries, keys and values. `largest` is the code's largest number."""
    keys, frames = count_keys(region.softmax), region.frames
    if 3 * keys // 4 + 2 > frames and keys != frames:
        raise NeedsFrames(3 * keys // 4 + 2)
    if keys == 1 and frames <= 2 * largest:
        raise NeedsFrames(2 * largest + 1)
    trials = _Trials(region)
    blocks = ("released", "corrected") if keys == 1 or keys % 4 == 0 else ()
    asformers = [AttentionForm(max(keys // 2, 1), blocks=name) for name in blocks]  # type: ignore[arg-type]
    if found := trials.best(asformers):
        return found
    form = _find_window(region, keys, largest)
    if found := trials.best([form, *[form._replace(soft=True)] * (form.window is not None)]):
        return found
    raise Refusal("its attention's weights are not those of a hard mask or of ASFormer's soft one")


def _ones(region: Attending) -> Tensor | None:
    return None if region.mask is None else torch.ones_like(value(region.mask))


def _find_window(region: Attending, keys: int, largest: int) -> AttentionForm:
    frames, (q, k, v) = region.frames, region.sources
    leaf = value(v.video).clone().requires_grad_()
    changes: Any = {v.video: lambda _: leaf.clone()}
    changes |= dict.fromkeys((q.projection, k.projection), torch.zeros_like)
    y = as_video(region.run(_ones(region), changes)[region.end], frames)

    def seen_by(frame: int) -> list[int]:
        (grad,) = torch.autograd.grad(y[0, :, frame] @ torch.rand(y.shape[1]), leaf, None, True)
        return as_video(grad, frames)[0].any(0).nonzero()[:, 0].tolist()

    def needs_more() -> Exception:
        if (
            frames > 8 * max(largest, 8) * min(keys, 16)
            or min(keys, frames) > 8 * _MAX_DENSE_FRAMES
        ):
            return Refusal("its attention has no regular window")
        return NeedsFrames(max(frames * 3 // 2, min(2 * largest, 2**40 * (keys < frames)) + 1))

    first, final = seen_by(0), seen_by(frames - 1)
    dilation = math.gcd(*first, *(frames - 1 - frame for frame in final))
    if dilation == 0:
        raise needs_more()
    count, after = -(-frames // dilation), len(first)
    last = seen_by((count - 1) * dilation)
    if len(last) == count and after in (1, count) and keys in (count, frames):
        if frames <= min(2 * largest, _MAX_DENSE_FRAMES if keys == frames else math.inf):
            raise NeedsFrames(min(2 * largest, 2 * frames) + 1)
        if dilation == 1:
            raise Refusal("its attention is over the whole video")
        return AttentionForm(causal=after == 1, dilation=dilation)
    if count in (after, len(last)) or not (first and last):
        raise needs_more()
    # The first block ends at the first query that sees a later key than frame 0 does.
    low, block = 0, min(after, count - 1)
    while block - low > 1:
        middle = (low + block) // 2
        sees_more = max(seen_by(middle * dilation), default=0) > first[-1]
        low, block = (low, middle) if sees_more else (middle, block)
    before = (count - 1) // block * block - last[0] // dilation
    if before < 0:
        raise Refusal("its attention has no regular window")
    return AttentionForm(block, overlap=(before, after - block), dilation=dilation)


class _Trials:
    """Compares forms with the region, on a mask with holes and with all scores lowered."""

    def __init__(self, region: Attending) -> None:
        self.region, pair = region, [source.projection for source in region.sources[:2]]
        self.width = shape(region.sources[0].weight)[0]
        self.masks = {
            soft: self._mask(_SOFT_ENTRIES if soft else _HARD_ENTRIES) for soft in (True, False)
        }

        def scores(mask: Tensor | None, fill: Callable[[Tensor], Tensor]) -> Tensor:
            results = region.run(mask, dict.fromkeys(pair, fill))
            return results[region.softmax.all_input_nodes[0]]  # type: ignore[no-any-return]

        holes, ones = scores(self.masks[True], torch.zeros_like), _ones(region)
        if ((holes < _SOFT_SCORE) & (holes > _HARD_SCORE)).any():
            raise Refusal("its attention's mask is neither hard nor ASFormer's soft one")
        # The scale times a head's width.
        self.gain = float(
            scores(ones, torch.ones_like).max() - scores(ones, torch.zeros_like).max()
        )
        if not 0 < self.gain < math.inf:
            raise Refusal("its attention's scores are not products of queries and keys")
        self.shift = math.sqrt(_LOWERING / self.gain)
        self.changes = {pair[0]: lambda u: u + self.shift, pair[1]: lambda u: u - self.shift}
        self._results: dict[bool, Tensor] = {}

    def _mask(self, entries: tuple[float, ...]) -> Tensor | None:
        if self.region.mask is None:
            return None
        mask = value(self.region.mask)
        return torch.tensor(entries)[torch.randint(len(entries), mask.shape)].to(mask.dtype)

    def best(self, windows: list[AttentionForm]) -> tuple[AttentionForm, list[Source]] | None:
        """Prefers a form that is right on hidden frames too, which later code may clear."""
        nearly, frames, (*pair, v) = None, self.region.frames, self.region.sources
        q, k = (self.changes[s.projection](_projected(s, frames)) for s in pair)
        values = _projected(v, frames)
        if q.shape != k.shape:
            raise Refusal("its attention's queries and keys differ in width")
        for form, swapped in itertools.product(self._variants(windows), (False, True)):
            is_soft = form.visible is None
            mask = self.masks[is_soft]
            if is_soft not in self._results:
                result = self.region.run(mask, self.changes)[self.region.end]
                self._results[is_soft] = as_video(result, frames)
            expected, scored = self._results[is_soft], (k, q) if swapped else (q, k)
            try:
                y = attend(*scored, values, mask, 0.0, form)
                y = y * DROPOUT_FACTOR if self.region.dropout else y
                for node in self.region.tail:
                    y = y * DROPOUT_FACTOR if kind(node) == "dropout" else _applied(node, y)
            except (ValueError, RuntimeError):
                continue
            if y.shape != expected.shape:
                continue
            found = form, [*(pair[::-1] if swapped else pair), v]
            # The recording may lack the branch that clears the NaN of a frame with no key.
            is_hidden = torch.zeros(frames, dtype=torch.bool)
            if mask is not None:
                is_hidden = mask.reshape(-1, frames)[0] != 1
            if is_close(y, torch.where(expected.isnan() & is_hidden, y, expected)):
                return found
            if not (nearly or is_hidden.all()):
                nearly = found if is_close(y[..., ~is_hidden], expected[..., ~is_hidden]) else None
        return nearly

    def _variants(self, windows: list[AttentionForm]) -> Iterator[AttentionForm]:
        divisors = [n for n in range(1, _MAX_HEADS + 1) if self.width % n == 0]
        for heads, form in itertools.product(divisors, windows):
            width = self.width // heads
            scale = None if math.isclose(self.gain, width**0.5, rel_tol=2e-6) else self.gain / width
            # Several heads add no scores to a softmax's own, so there must be that many more.
            if value(self.region.softmax).numel() % heads == 0:
                form = form._replace(heads=heads, scale=scale)
                if self.region.mask is None or form.soft or form.blocks:
                    yield form
                else:
                    for hides, visible in itertools.product((False, True), ("ne", "gt", "eq")):
                        yield form._replace(visible=visible, hides_queries=hides)


def _projected(source: Source, frames: int) -> Tensor:
    video = as_video(value(source.video), frames)
    return video if source.video is source.projection else _applied(source.projection, video)


def _applied(node: Node, video: Tensor) -> Tensor:
    """A projection or an activation of the region, applied to a whole video."""
    if (given := projection_of(node)) is not None:
        weight, bias = value(given[1]), None if given[2] is None else value(given[2])
        return F.conv1d(video, weight.reshape(*weight.shape[:2], 1), bias)
    function, args, kwargs = activation_call(node)
    return function(video, *args, **kwargs)  # type: ignore[no-any-return]


def activation_call(node: Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The activation as a function that is not in place, and its arguments after the input."""
    kwargs = {name: given for name, given in node.kwargs.items() if name != "inplace"}
    return getattr(F, kind(node)), node.args[1:], kwargs
