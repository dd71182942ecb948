"""Counts the calls of each patched module that ran fused, and says why the others did not."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from dass_kernels import dispatch
from dass_kernels.accelerate import calls
from dass_kernels.accelerate.errors import AccelerateWarning
from dass_kernels.accelerate.survey import Outcome

_MAX_REASONS = 8


@dataclass
class Watch:
    """Shared by the modules of one model, so that the model warns at most once."""

    is_settled: bool = False


@dataclass
class Tally:
    watch: Watch
    # Calls by the index of the plan that ran them, and by the reason why none did.
    fused: Counter[int] = field(default_factory=Counter)
    unfused: Counter[str] = field(default_factory=Counter)

    def count_fused(self, plan: int) -> None:
        self.fused[plan] += 1
        self.watch.is_settled = True

    def count_unfused(self, module: nn.Module, reason: str) -> None:
        is_listed = reason in self.unfused or len(self.unfused) < _MAX_REASONS
        self.unfused[reason if is_listed else "other reasons"] += 1
        # By a module's second call, the rest of the model has had its turn.
        if not self.watch.is_settled and self.unfused.total() > 1 and not dispatch.requested():
            self.watch.is_settled = True
            warnings.warn(
                f"No call of this model has run fused. {type(module).__name__} runs its own code, "
                f"because {reason}. Print the report of accelerate to see every layer",
                AccelerateWarning,
                stacklevel=2,
            )


# They are kept outside the modules, whose attributes and pickles must stay as they were.
TALLIES: WeakKeyDictionary[nn.Module, Tally] = WeakKeyDictionary()


def why_not_taken(outcome: Outcome, values: list[Any]) -> str:
    """The reason why no plan takes these arguments, naming the one that is to blame."""
    blamed = min((_misfits(plan.call, values) for plan in outcome.plans), key=len)
    if not blamed:
        return "the sizes or dtypes of its arguments lead to code that has no fused form"
    for call, reason in outcome.declined:
        if calls.fits(call, values, any_width=False):
            return f"with {blamed[0]}, {reason}"
    return f"it has no fused form for {blamed[0]}"


def _misfits(call: calls.Call, values: list[Any]) -> list[str]:
    names = list(call)
    found = []
    for index, (name, value) in enumerate(zip(names, values, strict=True)):
        pair = {names[0]: values[0]} | {name: value}
        if not calls.fits({key: call[key] for key in pair}, list(pair.values()), index > 0):
            found.append(f"{name}={_describe(value)}")
    return found


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"<this {value.dim()}-D tensor>"
    return repr(value) if type(value) in calls.PLAIN else f"<{type(value).__name__}>"
