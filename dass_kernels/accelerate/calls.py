"""The arguments of a module's `forward`: guessing them, making them, and checking real ones."""

import inspect
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dass_kernels.guards.modules import host_class
from dass_kernels.guards.refusals import Refusal

VIDEOS, FRAMES = "videos", "frames"
PLAIN = (type(None), bool, int, float, str)
_MAX_GUESSES, _MAX_STRINGS = 80, 6


@dataclass(frozen=True)
class Input:
    """A tensor argument. Each axis is VIDEOS, FRAMES or a width."""

    axes: tuple[int | str, ...]
    is_mask: bool = False
    dtype: torch.dtype = torch.float32

    def make(self, videos: int, frames: int, width: int | None = None) -> Tensor:
        sizes: dict[int | str, int] = {VIDEOS: videos, FRAMES: frames}
        shape = [sizes.get(axis) or width or int(axis) for axis in self.axes]
        if self.is_mask:
            # The mask has zeros, and also halves, which distinguish a mask from its square.
            return (torch.randint(8, shape).clamp(max=2) / 2).to(self.dtype)
        return (torch.randn(shape) / 2).requires_grad_()


# Maps each parameter of `forward` to an Input or a plain value.
Call = dict[str, Any]

_MASKS = [
    Input(axes, is_mask=True, dtype=dtype)
    for dtype in (torch.float32, torch.bool)
    for axes in ((VIDEOS, 3, FRAMES), (VIDEOS, 1, FRAMES), (VIDEOS, FRAMES))
]


@dataclass(frozen=True)
class Signature:
    names: tuple[str, ...]
    positional: int
    defaults: dict[str, Any]

    @staticmethod
    def of(module: nn.Module) -> "Signature":
        _, *all_parameters = inspect.signature(host_class(module).forward).parameters.values()
        named = [p for p in all_parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if not named:
            raise Refusal("its forward has no named argument")
        return Signature(
            tuple(p.name for p in named),
            sum(p.kind != p.KEYWORD_ONLY for p in named),
            {p.name: p.default for p in named if p.default is not p.empty},
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """One value per parameter, or None. `inspect` would be too slow to run on every call."""
        if len(args) > self.positional:
            return None
        values, used = list(args), 0
        for name in self.names[len(args) :]:
            if name in kwargs:
                values.append(kwargs[name])
                used += 1
            elif name in self.defaults:
                values.append(self.defaults[name])
            else:
                return None
        return values if used == len(kwargs) else None

    def call(self, function: Any, values: list[Any]) -> Any:
        keywords = dict(zip(self.names[self.positional :], values[self.positional :], strict=True))
        return function(*values[: self.positional], **keywords)


def make(
    call: Call, videos: int, frames: int, width: int | None = None, rows: int | None = None
) -> list[Any]:
    """Random arguments for `call`. `width` overrides the features' width, and `rows` the masks'."""
    return [
        v.make(videos, frames, rows if v.is_mask else width) if isinstance(v, Input) else v
        for v in call.values()
    ]


def guesses(signature: Signature, widths: list[int], strings: Collection[str]) -> Iterator[Call]:
    """Calls that might run, likeliest first. The first argument is assumed to be the features."""
    firsts = [
        Input(axes)
        for width in widths
        for axes in ((VIDEOS, width, FRAMES), (VIDEOS, FRAMES, width), (FRAMES, VIDEOS, width))
    ]
    # A second input may be joined to the first along the channels.
    rests = [width - widths[0] for width in widths[1:2] if width > widths[0]]
    features = [Input((VIDEOS, width, FRAMES)) for width in dict.fromkeys([*widths, *rests])]
    others = [*_MASKS[:2], *features, *_MASKS[2:], None, False, *_likely(strings)]
    choices: list[list[Any]] = [firsts]
    for name in signature.names[1:]:
        default = signature.defaults.get(name, others)
        # A mask may be needed though it has a default.
        choices.append(others if default is others else [default, *_MASKS[:2] * (default is None)])
    ranks = itertools.islice(itertools.product(*(range(len(c)) for c in choices)), 50_000)
    for number, rank in enumerate(sorted(ranks, key=sum)[:_MAX_GUESSES]):
        yield {name: c[i] for name, c, i in zip(signature.names, choices, rank, strict=True)}
        if number == 0 and sum(c is others for c in choices) > 1:
            # Several required arguments are often options that are switched off.
            first, *rest = signature.names
            yield {first: firsts[0]} | {name: signature.defaults.get(name) for name in rest}


def variations(
    call: Call,
    unused: Collection[str],
    strings: Collection[str],
    inspects_tensors: bool,
    widths: list[int],
) -> Iterator[list[Call]]:
    """Groups of calls that differ from `call` in one argument. One of each group is enough."""
    first, *names = call
    for name in names:
        value, alternatives = call[name], []
        if value is None:
            # An embedding may be given for each frame, or for each video.
            others = [width for width in widths if width not in call[first].axes]
            per_frame = [Input((VIDEOS, width, FRAMES)) for width in others]
            alternatives.append([*_MASKS, call[first], *per_frame])
            alternatives.append([Input((VIDEOS, width)) for width in others])
        if isinstance(value, Input):
            alternatives.append([None])
            alternatives += [[mask] for mask in _MASKS if value.is_mask and inspects_tensors]
        if isinstance(value, bool):
            alternatives += [[False], [True]]
        if isinstance(value, str) or name in unused:
            alternatives += [[string] for string in _likely(strings)]
        for group in alternatives:
            yield [call | {name: other} for other in group]


def with_boolean_masks(call: Call) -> Call:
    return {
        name: replace(v, dtype=torch.bool) if isinstance(v, Input) and v.is_mask else v
        for name, v in call.items()
    }


def _likely(strings: Collection[str]) -> list[str]:
    return sorted(string for string in strings if string.isidentifier())[:_MAX_STRINGS]


def observed(signature: Signature, values: list[Any], frames: int) -> Call | None:
    """Describes a parent's call on one video of `frames`, or None if it cannot be rebuilt."""
    call: Call = {}
    for name, value in zip(signature.names, values, strict=True):
        if isinstance(value, Tensor):
            axes: list[int | str] = list(value.shape)
            if axes.count(frames) > 1 or 1 not in axes or not (call or frames in axes):
                return None
            axes[axes.index(1)] = VIDEOS
            axes = [FRAMES if axis == frames else axis for axis in axes]
            value = Input(tuple(axes), not value.requires_grad, value.dtype)
        elif type(value) not in PLAIN:
            return None
        call[name] = value
    return call if isinstance(next(iter(call.values())), Input) else None


def fits(call: Call, values: list[Any], any_width: bool) -> bool:
    """Whether `values` match `call`. Only the first tensor's width must, as masks' rows vary."""
    videos = frames = None
    for index, (expected, value) in enumerate(zip(call.values(), values, strict=True)):
        if not isinstance(expected, Input):
            if type(value) is not type(expected) or value != expected:
                return False
            continue
        if type(value) not in (Tensor, nn.Parameter) or value.dim() != len(expected.axes):
            return False
        if index == 0:
            videos = value.shape[expected.axes.index(VIDEOS)]
            frames = value.shape[expected.axes.index(FRAMES)]
        for axis, size in zip(expected.axes, value.shape, strict=True):
            wanted = videos if axis == VIDEOS else frames if axis == FRAMES else axis
            if (isinstance(axis, str) or (index == 0 and not any_width)) and size != wanted:
                return False
    return True
