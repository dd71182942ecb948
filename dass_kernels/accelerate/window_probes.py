"""Further probes for attention whose window was inferred, or whose code has `idioms`."""

import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from dass_kernels.accelerate import calls, idioms
from dass_kernels.accelerate.attention import WINDOW_ATTENTION
from dass_kernels.accelerate.confirming import HostFails
from dass_kernels.accelerate.errors import at
from dass_kernels.accelerate.plans import Plan
from dass_kernels.accelerate.recording import Recording
from dass_kernels.accelerate.sizes import SizeComparison
from dass_kernels.guards.refusals import Refusal

_LONG_FRAMES, _FEW_FRAMES = 4096, 6


def confirm_windows(
    plan: Plan,
    recording: Recording,
    rough_ops: set[Any],
    check: Callable[[Plan, list[Any]], None],
    record: Callable[[int, list[Any]], Recording | None],
) -> None:
    """Tries more lengths and masks, and each branch on both sides.

    `check` compares the plan with the host. `rough_ops` are those of the unchanged recording.
    """
    regions = [region for region in plan.program.regions if region.form]
    is_inferred = any(region.kind == WINDOW_ATTENTION for region in regions)
    if not (is_inferred or recording.branches or recording.keeps_state):
        return
    frames, largest = recording.frames, recording.largest_number
    # A window that seems unbounded may end at the product of two of the code's numbers.
    is_unbounded = any(region.form and region.form.window is None for region in regions)
    long = max(min(largest**2, _LONG_FRAMES) * is_unbounded + 2 * largest + 3, frames + 1)
    # A table that is rebuilt for a longer video sets no limit.
    limits = set[int]().union(
        *(r.limits for r in regions if not (recording.keeps_state and r.constants))
    )
    limits.update(*(branch.limits for branch in recording.branches))
    for limit in sorted(n for n in limits if frames < n <= idioms.MAX_NUMBER)[-1:]:
        # A stored mask may allow no more frames than it has.
        for length in (limit, limit + 2):
            with suppress(HostFails):
                check(plan, next(_with_masks(plan.call, length, False)))
    _guard(
        plan, limits | (recording.numbers if is_unbounded else set()), max(long, idioms.MAX_NUMBER)
    )
    whole = max(region.size for region in regions) * 3
    sides, has_mask = set(recording.branches), any(map(_is_mask, plan.call.values()))
    # The lengths rise and fall, so a table that the host keeps is both rebuilt and reused.
    for length in (
        max(min(frames // 2, whole), _FEW_FRAMES) | 1,
        long,
        max(whole, 12),
        _FEW_FRAMES,
    ):
        for values in _with_masks(plan.call, length, has_mask and length != long):
            with suppress(HostFails):
                check(plan, values)
            wanted = recording.branches and length != long and plan.takes(values)
            if wanted and (other := record(length, values)):
                sides |= other.branches
                if not idioms.rough_ops(other.graph) <= rough_ops:
                    raise Refusal(idioms.BRANCHES)
    # Without a mask, only the length can decide a branch.
    taken = {(branch.scope, branch.line, branch.outcome) for branch in sides}
    for scope, line, outcome, is_monotone, _ in sides if has_mask else ():
        if not is_monotone and (scope, line, not outcome) not in taken:
            raise at(line, Refusal(f"{idioms.BRANCHES}, and no test input takes its other side"))


def _guard(plan: Plan, limits: set[int], tested: int) -> None:
    """Leaves to the host the lengths and the masks that could make it do something else."""
    axes = [getattr(given, "axes", ()) for given in plan.call.values()]
    if untested := [limit for limit in limits if limit > tested]:
        axis = axes[0].index(calls.FRAMES)
        plan.comparisons.append(SizeComparison(0, axis, operator.le, min(untested), True))
    for index in plan.program.masks:
        if axes[index] == (calls.VIDEOS, 1, calls.FRAMES):
            plan.comparisons.append(SizeComparison(index, 1, operator.eq, 1, True))


def _is_mask(given: Any) -> bool:
    return isinstance(given, calls.Input) and given.is_mask


def _with_masks(call: calls.Call, frames: int, varies: bool) -> Iterator[list[Any]]:
    """Arguments whose masks are full and, with `varies`, also padded, sparse and empty."""
    positions = torch.arange(frames)
    patterns = [positions >= 0, positions <= frames // 4, positions % 7 == 1, positions < 0]
    for pattern in patterns if varies else patterns[:1]:
        values = calls.make(call, 1, frames)
        for value, given in zip(values, call.values(), strict=True):
            if _is_mask(given):
                value.movedim(given.axes.index(calls.FRAMES), -1).copy_(pattern)
        yield values
