"""One state of all that the function reads, and the calls that have been seen in that state."""

import gc
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dass_kernels.guards.state import Checker
from dass_kernels.replay.calls import Call, is_ordinary
from dass_kernels.replay.reach import Reach
from dass_kernels.torch_internals import PARAMETERS, tree_flatten


class Scope:
    """Raises `Refusal` if the state cannot be guarded."""

    def __init__(self, call: Call, model: nn.Module, device: torch.device) -> None:
        function = call.function
        roots = {"model": model, getattr(function, "__name__", "function"): function}
        roots |= {f"<{type(each).__name__} {n}>": each for n, each in enumerate(call.objects)}
        reach = Reach(roots, device)
        self.model, self.device, self.objects = model, device, call.objects
        self.checker, self.generators = Checker(reach.state), reach.generators
        self.files = {each.__code__.co_filename for each in reach.code.functions}
        self._tensors, self._caches = reach.tensors, reach.caches
        self.places = [
            (holder, name, parameter)
            for holder in (vars(module)[PARAMETERS] for module in reach.modules)
            for name, parameter in holder.items()
            if parameter is not None and parameter.requires_grad
        ]
        self.parameters: list[Tensor] = list(dict.fromkeys(place[2] for place in self.places))
        # Its replays, less what its recordings have cost.
        self.saved = 0
        # Why each kind of call cannot be recorded.
        self.refusals: dict[Hashable, str] = {}

    def change(self, objects: Sequence[Any]) -> str | None:
        """What differs from this state, for a call with these objects among its arguments."""
        if len(objects) != len(self.objects) or any(map(operator.is_not, objects, self.objects)):
            return "an argument that is no tensor or plain value has changed"
        result = self.checker.fetch(self.model)
        return result if isinstance(result, str) else None

    def readable(self) -> list[Tensor]:
        """The tensors whose addresses a graph may hold: guarded ones, and those cached for good."""
        # A cache does not show its results in any other way.
        stores = [each for each in gc.get_referents(*self._caches) if type(each) is dict]
        cached = tree_flatten([list(store.values()) for store in stores])[0]
        return [*self._tensors, *(x for x in cached if isinstance(x, Tensor) and is_ordinary(x))]

    @contextmanager
    def swapped(self, stand_in: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
        """Gives the modules stand-ins for their trained parameters, on the same memory."""
        stand_ins = {parameter: stand_in(parameter) for parameter in self.parameters}
        for holder, name, parameter in self.places:
            holder[name] = stand_ins[parameter]
        try:
            yield list(stand_ins.values())
        finally:
            for holder, name, parameter in self.places:
                if holder.get(name) is stand_ins[parameter]:
                    holder[name] = parameter
