"""The kinds of guard. Each writes code that checks one value, and names it if it has changed."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dass_kernels.guards.code import Code
from dass_kernels.guards.modules import host_class, join
from dass_kernels.torch_internals import (
    CHILDREN,
    HOOKS,
    assert_async,
    constant_under_compile,
    version_of,
)


@dataclass
class Guard:
    """The base class, which always holds. It stands for a value with nothing to check."""

    def write(self, code: Code, value: str, name: str) -> None:
        """Adds the checks of the variable `value`, which the user knows as `name`."""


def changed(name: str) -> str:
    return f"`{name}` has changed"


@dataclass
class EqualityGuard(Guard):
    expected: Any

    def write(self, code: Code, value: str, name: str) -> None:
        kind, expected = code.constant(type(self.expected)), code.constant(self.expected)
        equal = f"isinstance({value}, {kind}) and {value} == {expected}"
        if self.expected is None or isinstance(self.expected, bool):
            equal = f"{value} is {expected}"
        elif type(self.expected) is tuple:
            equal = f"type({value}) is tuple and {value} == {expected}"
        code.require(equal, changed(name))


@dataclass
class IdentityGuard(Guard):
    expected: Any

    def write(self, code: Code, value: str, name: str) -> None:
        code.require(f"{value} is {code.constant(self.expected)}", changed(name))


@dataclass
class ShapeGuard(Guard):
    shape: tuple[int, ...]
    # The tensor's id and version. The check ignores them, but comparing the guards from before and
    # after a call shows whether the call replaced or changed the tensor.
    identity: tuple[int, int]

    def write(self, code: Code, value: str, name: str) -> None:
        is_tensor = f"isinstance({value}, {code.constant(Tensor)})"
        code.require(f"{is_tensor} and {value}.shape == {self.shape}", changed(name))


@dataclass(eq=False)
class ValueGuard(Guard):
    """Checks a tensor whose values a kernel assumes, such as ASFormer's window mask."""

    expected: Tensor

    def write(self, code: Code, value: str, name: str) -> None:
        call = f"{code.constant(_has_values)}({value}, {code.constant(self.expected)})"
        code.require(call, changed(name))


def _has_values(value: Any, expected: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.requires_grad or not _equal(value, expected):
        return False
    if torch.compiler.is_compiling():
        same = (value == expected.to(value.device)).all()
        assert_async(same, "an attention mask changed after torch.compile")
    return True


_is_on_the_host = operator.attrgetter("is_cpu")
_equal_on_a_device = WeakIdKeyDictionary()


@constant_under_compile
def _equal(value: Tensor, expected: Tensor) -> bool:
    if _is_on_the_host(value) or value.is_inference():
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

    def write(self, code: Code, value: str, name: str) -> None:
        registered = "root"
        for part in self.path:
            registered = code.attribute(registered, part, CHILDREN)
        code.require(f"{value} is {registered}", changed(name))


@dataclass
class ItemsGuard(Guard):
    kind: type
    length: int
    items: list[tuple[Any, Guard]]

    def write(self, code: Code, value: str, name: str) -> None:
        is_kind = f"isinstance({value}, {code.constant(self.kind)})"
        code.require(f"{is_kind} and len({value}) == {self.length}", changed(name))
        for key, guard in self.items:
            if issubclass(self.kind, Mapping):
                code.require(f"{code.constant(key)} in {value}", changed(name))
            guard.write(code, code.let(f"{value}[{code.constant(key)}]"), f"{name}[{key!r}]")


@dataclass
class AttributesGuard(Guard):
    attributes: list[tuple[str, Guard]]
    # Where a module keeps each attribute; see `Code.attribute`.
    places: dict[str, str] = field(default_factory=dict, kw_only=True, compare=False)

    def write(self, code: Code, value: str, name: str) -> None:
        for attribute, guard in self.attributes:
            inner = code.attribute(value, attribute, self.places.get(attribute))
            guard.write(code, inner, join(name, attribute))


@dataclass
class ModuleGuard(AttributesGuard):
    """Checks a module whose code the recording replaces."""

    kind: type
    methods: list[tuple[str, Any]]
    children: int

    def write(self, code: Code, value: str, name: str) -> None:
        kind = code.constant(self.kind)
        for method, function in self.methods:
            reason = changed(f"{self.kind.__name__}.{method}")
            code.require(f"{kind}.{method} is {code.constant(function)}", reason)
        self.write_module(code, value, name)
        super().write(code, value, name)

    def write_module(self, code: Code, value: str, name: str) -> None:
        """Checks the class, the number of children and the hooks."""
        kind = code.constant(self.kind)
        is_patched = f"{code.constant(host_class)}({value}) is {kind}"
        code.require(f"type({value}) is {kind} or {is_patched}", changed(name or "__class__"))
        children = code.attribute(value, CHILDREN, "__dict__")
        code.require(f"len({children}) == {self.children}", changed(name or "children()"))
        if value != "root":
            own = code.let(f"{value}.__dict__") if code.is_direct else f"{value}.__dict__"
            hooks = [f"{own}[{h!r}]" if code.is_direct else f"len({value}.{h})" for h in HOOKS]
            hooked = " or ".join([f"'forward' in {own}", *hooks])
            code.require(f"not ({hooked})", f"`{name}` has a hook")


def first_difference(before: Guard, after: Guard, name: str = "") -> str:
    """The name of the innermost attribute in which two unequal guards differ."""
    if isinstance(before, AttributesGuard) and isinstance(after, AttributesGuard):
        old, new = dict(before.attributes), dict(after.attributes)
        for key in old | new:
            if old.get(key) != new.get(key):
                return first_difference(
                    old.get(key, Guard()), new.get(key, Guard()), join(name, key)
                )
    return name
