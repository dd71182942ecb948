"""The kinds of guard that only a graph needs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dass_kernels.guards.checks import Guard, IdentityGuard, changed
from dass_kernels.guards.code import Code
from dass_kernels.torch_internals import version_of


@dataclass(eq=False)
class AllGuard(Guard):
    guards: list[Guard]

    def write(self, code: Code, value: str, name: str) -> None:
        for guard in self.guards:
            guard.write(code, value, name)


@dataclass(eq=False)
class SameGuard(IdentityGuard):
    """Checks that a value is still the same object, and then looks inside it."""

    inside: Guard

    def write(self, code: Code, value: str, name: str) -> None:
        super().write(code, value, name)
        self.inside.write(code, value, name)


@dataclass(eq=False)
class CountGuard(Guard):
    """Checks that an object has no new attribute, which might hide a method or a default."""

    # The length of `__dict__`, and of each dict in there that holds attributes.
    lengths: dict[str, int]

    def write(self, code: Code, value: str, name: str) -> None:
        for place, length in self.lengths.items():
            holder = code.attribute(value, place, None if place == "__dict__" else "__dict__")
            code.require(f"len({holder}) == {length}", changed(f"vars({name})"))


@dataclass(eq=False)
class AddressGuard(Guard):
    """Checks that a tensor is where the graph reads it. Its values may change."""

    # A view, which keeps the address from being given to another tensor.
    memory: Tensor
    requires_grad: bool
    version: int | None

    def write(self, code: Code, value: str, name: str) -> None:
        memory = self.memory
        same = f"{value}.data_ptr() == {memory.data_ptr()} and {value}.shape == {(*memory.shape,)}"
        code.require(f"{same} and {value}.requires_grad is {self.requires_grad}", changed(name))
        if self.version is not None:
            version = f"{code.constant(version_of)}({value})"
            code.require(f"{version} == {self.version}", changed(name))


@dataclass(eq=False)
class ContentsGuard(Guard):
    """Checks an array or a tensor on the host, whose values Python code can read unseen."""

    expected: tuple[Any, ...]

    def write(self, code: Code, value: str, name: str) -> None:
        contents = f"{code.constant(contents_of)}({value})"
        code.require(f"{contents} == {code.constant(self.expected)}", changed(name))


def contents_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.dtype, value.device, value.tolist()
    return value.dtype, value.shape, value.tobytes()
