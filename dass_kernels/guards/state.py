"""The guards of a recording.

A recording skips the user's Python code, so it is valid only while everything that code could read
is unchanged. `Walk` finds those values, and a `Checker` looks at them on every call.
"""

import inspect
import numbers
import random
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dass_kernels.guards.checks import (
    AliasGuard,
    AttributesGuard,
    EqualityGuard,
    Guard,
    IdentityGuard,
    ItemsGuard,
    ModuleGuard,
    ShapeGuard,
    ValueGuard,
)
from dass_kernels.guards.code import Code
from dass_kernels.guards.modules import host_class, is_library, join
from dass_kernels.guards.reads import Reads
from dass_kernels.guards.refusals import Refusal
from dass_kernels.torch_internals import BUFFERS, CHILDREN, PARAMETERS, own_tensors, version_of

_PLAIN = (numbers.Number, str, type(None), Enum, torch.dtype, torch.device, range)


@dataclass
class State:
    """All the guards of one recording."""

    module: Guard = field(default_factory=Guard)
    # Globals and closure cells.
    outside: list[tuple[Any, str, Guard]] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


class Checker:
    """Checks a `State`. The same pass over the modules also fetches the attributes at `paths`."""

    def __init__(self, state: State, paths: Sequence[str] = ()) -> None:
        self._direct, self._general = (_written(state, paths, direct) for direct in (True, False))

    def fetch(self, root: nn.Module) -> Any:
        """A tuple of the attributes, or a string that says what has changed."""
        if not torch.compiler.is_compiling():
            try:
                return self._direct(root)
            except (KeyError, AttributeError):
                pass  # DataParallel's replicas, for one, keep their weights elsewhere.
        return self._general(root)

    def holds(self, root: nn.Module) -> bool:
        return not isinstance(self.fetch(root), str)


def _written(state: State, paths: Sequence[str], is_direct: bool) -> Callable[[Any], Any]:
    code = Code(is_direct)
    for holder, name, guard in state.outside:
        read = f"get({name!r})" if isinstance(holder, dict) else "cell_contents"
        guard.write(code, code.let(f"{code.constant(holder)}.{read}"), name)
    state.module.write(code, "root", "")
    fetched = []
    for path in paths:
        value = "root"
        for name in path.split("."):
            value = code.attribute(value, name)
        fetched.append(f"{value}, ")
    return code.function(f"({''.join(fetched)})")


class Walk:
    """Finds the guards of a module and of all that its code reads.

    `called` has the children that the recording still calls. `by_value` names the tensors whose
    values are checked, and not only their shapes.
    """

    max_depth, max_items = 4, 64
    # A fused program reads a Dropout's rate and mode on each call, so those need no guard.
    reads_rates = True

    def __init__(
        self,
        root: nn.Module,
        called: Collection[str],
        reads: Callable[[nn.Module], Reads],
        by_value: Collection[str] = (),
    ) -> None:
        self.called, self.reads, self.by_value = called, reads, by_value
        self.paths = {id(module): path for path, module in root.named_modules()}
        self.state = State()
        self.outside: dict[tuple[int, str], Any] = {}
        self.state.module = self.module(root, "", set(), skipped=True)
        for (_, name), holder in self.outside.items():
            value = holder[name] if isinstance(holder, dict) else holder.cell_contents
            guard = self.value(value, None, self.state.names, 1)
            if guard not in (Guard(), AttributesGuard([])):
                self.state.outside.append((holder, name, guard))

    def module(self, module: nn.Module, path: str, names: set[str], skipped: bool) -> Guard:
        if skipped and self.reads_rates and host_class(module) is nn.Dropout:
            names = names | {"inplace"}
        elif skipped:
            reads = self.reads(module)
            names = names | reads.names | reads.strings
            self.outside |= {(id(holder), name): holder for holder, name in reads.outside()}
        self.state.names |= names

        cls, attributes = host_class(module), []
        stored = {*vars(module), *own_tensors(module)} - {CHILDREN, "forward"}
        stored |= {name for base in cls.__mro__ for name in _constants_of(base)}
        if skipped and names & {"getattr", "hasattr"}:
            stored |= {name for name in self.reads(module).strings if not hasattr(module, name)}
        for name in sorted(stored & names):
            guard = self.value(getattr(module, name, None), join(path, name), names, 1)
            attributes.append((name, guard))
        for name, child in getattr(module, CHILDREN).items():
            if skipped or name in names:
                guard = self.value(child, join(path, name), names, 1, skipped)
                attributes += [] if guard == AttributesGuard([]) else [(name, guard)]
        if skipped:
            members = [(name, getattr(cls, name, None)) for name in sorted(names | {"forward"})]
            methods = [
                (name, member)
                for name, member in members
                if inspect.isfunction(member)
                and (name == "forward" or not is_library(member.__module__))
            ]
            children = len(getattr(module, CHILDREN))
            return ModuleGuard(attributes, cls, methods, children, places=_places(module))
        return AttributesGuard(attributes)

    def value(
        self, value: Any, path: str | None, names: set[str], depth: int, skipped: bool = False
    ) -> Guard:
        if is_plain_value(value):
            return EqualityGuard(value)
        if isinstance(value, Tensor):
            if path in self.by_value:
                return ValueGuard(value.detach().clone())
            return ShapeGuard(tuple(value.shape), (id(value), version_of(value)))
        if id(value) in self.paths:
            registered = self.paths[id(value)]
            if registered != path:
                return AliasGuard(tuple(filter(None, registered.split("."))))
            return self.module(value, registered, names, skipped and path not in self.called)
        if is_generator(value):
            raise Refusal("its Python code draws random numbers")
        if inspect.ismethod(value):
            return AttributesGuard([("__func__", IdentityGuard(value.__func__))])
        if inspect.isroutine(value):
            # `reads_of` has followed global functions. One stored on an object could be swapped.
            return Guard() if path is None else IdentityGuard(value)
        if isinstance(value, set | frozenset):
            return EqualityGuard(value.copy())
        if depth > self.max_depth:
            return Guard()
        if isinstance(value, list | tuple | deque | Mapping):
            keys = list(value) if isinstance(value, Mapping) else list(range(len(value)))
            if len(keys) > self.max_items:
                keys = [key for key in keys if key in names]
            items = [(k, self.value(value[k], f"{path}[{k!r}]", names, depth + 1)) for k in keys]
            return ItemsGuard(type(value), len(value), items)
        return self.parts(value, sorted(self.attributes(value, names)), path, names, depth)

    def parts(
        self, value: Any, parts: Sequence[str], path: str | None, names: set[str], depth: int
    ) -> Guard:
        inner = ((part, getattr(value, part, None)) for part in parts)
        return AttributesGuard(
            [(part, self.value(each, f"{path}.{part}", names, depth + 1)) for part, each in inner]
        )

    def attributes(self, value: Any, names: set[str]) -> set[str]:
        """The attributes to guard of an object, a class or a Python module."""
        if isinstance(value, ModuleType | type):
            home = value.__name__ if isinstance(value, ModuleType) else value.__module__
            return set() if is_library(home) else names.intersection(_constants_of(value))
        return names & {*getattr(value, "__dict__", ()), *_constants_of(type(value))}


def _places(module: nn.Module) -> dict[str, str]:
    """The dict that holds each attribute, unless the class has a property or the like for it."""
    places = {
        name: place for place in (CHILDREN, BUFFERS, PARAMETERS) for name in vars(module)[place]
    }
    places |= dict.fromkeys(vars(module), "__dict__")
    return {name: place for name, place in places.items() if not hasattr(type(module), name)}


def is_generator(value: Any) -> bool:
    """Whether `value` is one of Python's or NumPy's random generators."""
    return isinstance(value, random.Random) or type(value).__module__.startswith("numpy.random")


def is_plain_value(value: Any) -> bool:
    """Whether `value` cannot change, and can be compared with `==`."""
    if isinstance(value, _PLAIN):
        return True
    return type(value) is tuple and all(type(item) is int for item in value)


def _constants_of(space: Any) -> list[str]:
    """The attributes of a class or a Python module that are data, and not code."""
    if isinstance(space, type) and is_library(space.__module__):
        return []
    return [
        name
        for name, value in vars(space).items()
        if not name.startswith("__") and not hasattr(type(value), "__get__")
    ]
