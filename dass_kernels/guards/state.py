"""Guards, which check that a recording is still valid.

A recording skips the host's Python code, so it is valid only while everything that code could read
is unchanged. `holds` runs on every call, and torch.compile traces it.
"""

import inspect
import numbers
import random
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dass_kernels.guards.modules import host_class, is_library, join
from dass_kernels.guards.reads import Reads
from dass_kernels.guards.refusals import Refusal
from dass_kernels.torch_internals import (
    CHILDREN,
    assert_async,
    constant_under_compile,
    is_hooked,
    own_tensors,
    version_of,
)

_PLAIN = (numbers.Number, str, type(None), Enum, torch.dtype, torch.device, range)
_MAX_DEPTH, _MAX_ITEMS = 4, 64


@dataclass
class Guard:
    """The base class, which always holds. It stands for a value with nothing to check."""

    def holds(self, value: Any, root: nn.Module) -> bool:
        return True


@dataclass
class EqualityGuard(Guard):
    expected: Any

    def holds(self, value: Any, root: nn.Module) -> bool:
        return isinstance(value, type(self.expected)) and bool(value == self.expected)


@dataclass
class IdentityGuard(Guard):
    expected: Any

    def holds(self, value: Any, root: nn.Module) -> bool:
        return value is self.expected


@dataclass
class ShapeGuard(Guard):
    shape: tuple[int, ...]
    # The tensor's id and version. `holds` ignores them, but comparing the guards from before and
    # after a call shows whether the call replaced or changed the tensor.
    identity: tuple[int, int]

    def holds(self, value: Any, root: nn.Module) -> bool:
        return isinstance(value, Tensor) and value.shape == self.shape


@dataclass(eq=False)
class ValueGuard(Guard):
    """Checks a tensor whose values a kernel assumes, such as ASFormer's window mask."""

    expected: Tensor

    def holds(self, value: Any, root: nn.Module) -> bool:
        if not isinstance(value, Tensor) or value.requires_grad or not _equal(value, self.expected):
            return False
        if torch.compiler.is_compiling():
            same = (value == self.expected.to(value.device)).all()
            assert_async(same, "an attention mask changed after torch.compile")
        return True


_equal_on_a_device = WeakIdKeyDictionary()


@constant_under_compile
def _equal(value: Tensor, expected: Tensor) -> bool:
    if value.is_cpu or value.is_inference():
        return torch.equal(value.to(expected), expected)
    # Comparing waits for the device, so it is done once for each version of the tensor.
    version, other, equal = _equal_on_a_device.get(value, (None, None, False))
    if version != version_of(value) or other is not expected:
        equal = torch.equal(value.to(expected), expected)
        _equal_on_a_device[value] = (version_of(value), expected, equal)
    return bool(equal)


@dataclass
class AliasGuard(Guard):
    """Checks a reference to a module that is registered elsewhere, such as one in a plain list."""

    path: tuple[str, ...]

    def holds(self, value: Any, root: nn.Module) -> bool:
        for name in self.path:
            root = getattr(root, name, root)
        return value is root


@dataclass
class ItemsGuard(Guard):
    kind: type
    length: int
    items: list[tuple[Any, Guard]]

    def holds(self, value: Any, root: nn.Module) -> bool:
        if not isinstance(value, self.kind) or len(value) != self.length:  # type: ignore[arg-type]
            return False
        for key, guard in self.items:
            if isinstance(value, Mapping) and key not in value:
                return False
            if not guard.holds(value[key], root):  # type: ignore[index]
                return False
        return True


@dataclass
class AttributesGuard(Guard):
    attributes: list[tuple[str, Guard]]

    def holds(self, value: Any, root: nn.Module) -> bool:
        return all(guard.holds(getattr(value, name, None), root) for name, guard in self.attributes)


@dataclass
class ModuleGuard(AttributesGuard):
    """Checks a module whose code the recording replaces."""

    kind: type
    methods: list[tuple[str, Any]]
    children: int

    def holds(self, value: Any, root: nn.Module) -> bool:
        for name, method in self.methods:
            if getattr(self.kind, name) is not method:
                return False
        return (
            host_class(value) is self.kind
            and len(getattr(value, CHILDREN)) == self.children
            and (value is root or not is_hooked(value))
            and AttributesGuard.holds(self, value, root)
        )


@dataclass
class State:
    """All the guards of one recording."""

    module: Guard = field(default_factory=Guard)
    # Globals and closure cells.
    outside: list[tuple[Any, str, Guard]] = field(default_factory=list)
    names: set[str] = field(default_factory=set)

    def holds(self, root: nn.Module) -> bool:
        for holder, name, guard in self.outside:
            value = holder.get(name) if isinstance(holder, dict) else holder.cell_contents
            if not guard.holds(value, root):
                return False
        return self.module.holds(root, root)


def state_of(
    root: nn.Module,
    called: Collection[str],
    reads: Callable[[nn.Module], Reads],
    by_value: Collection[str] = (),
) -> State:
    """Builds the guards for a recording of `root`.

    `called` has the children that the recording still calls. `by_value` names the tensors whose
    values are checked, and not only their shapes.
    """
    return Walk(root, called, reads, by_value).state


class Walk:
    def __init__(
        self,
        root: nn.Module,
        called: Collection[str],
        reads: Callable[[nn.Module], Reads],
        by_value: Collection[str],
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
        if skipped and host_class(module) is nn.Dropout:
            # The program reads its rate and mode on each call, so those need no guard.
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
            return ModuleGuard(attributes, cls, methods, len(getattr(module, CHILDREN)))
        return AttributesGuard(attributes)

    def value(
        self, value: Any, path: str | None, names: set[str], depth: int, skipped: bool = False
    ) -> Guard:
        if isinstance(value, _PLAIN):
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
        if isinstance(value, random.Random) or type(value).__module__.startswith("numpy.random"):
            raise Refusal("its Python code draws random numbers")
        if inspect.ismethod(value):
            return AttributesGuard([("__func__", IdentityGuard(value.__func__))])
        if inspect.isroutine(value):
            # `reads_of` has followed global functions. One stored on an object could be swapped.
            return Guard() if path is None else IdentityGuard(value)
        if isinstance(value, set | frozenset):
            return EqualityGuard(value.copy())
        if depth > _MAX_DEPTH:
            return Guard()
        if isinstance(value, list | tuple | deque | Mapping):
            keys = list(value) if isinstance(value, Mapping) else list(range(len(value)))
            if len(keys) > _MAX_ITEMS:
                keys = [key for key in keys if key in names]
            items = [(key, self.value(value[key], "?", names, depth + 1)) for key in keys]
            return ItemsGuard(type(value), len(value), items)
        if isinstance(value, ModuleType | type):
            home = value.__name__ if isinstance(value, ModuleType) else value.__module__
            found = set() if is_library(home) else set(_constants_of(value))
        else:
            found = {*getattr(value, "__dict__", ()), *_constants_of(type(value))}
        return AttributesGuard(
            [
                (name, self.value(getattr(value, name), "?", names, depth + 1))
                for name in sorted(found & names)
            ]
        )


def _constants_of(space: Any) -> list[str]:
    """The attributes of a class or a Python module that are data, and not code."""
    if isinstance(space, type) and is_library(space.__module__):
        return []
    return [
        name
        for name, value in vars(space).items()
        if not name.startswith("__") and not hasattr(type(value), "__get__")
    ]
