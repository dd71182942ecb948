"""Finds the Python state that a module's code can read, from the names in its bytecode.

These names only decide what the guards watch. They play no part in recognising a layer.
"""

import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from dass_kernels.guards.modules import callees, host_class, is_library


@dataclass
class Reads:
    names: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    functions: list[FunctionType] = field(default_factory=list)

    def add(self, function: FunctionType) -> None:
        """Adds what the function's own code names."""
        self.functions.append(function)
        for code in _codes(function.__code__):
            docstring = function.__doc__
            groups = [c if isinstance(c, tuple | frozenset) else [c] for c in code.co_consts]
            self.strings |= {c for own in groups for c in own if isinstance(c, str)} - {docstring}
            self.names.update(code.co_names)

    def outside(self) -> Iterator[tuple[Any, str]]:
        """Yields (its dict, name) for each global, and (cell, "cell_contents") for each cell."""
        for function in self.functions:
            if not is_library(function.__module__):
                space = function.__globals__
                yield from ((space, name) for name in globals_of(function) if name in space)
                yield from ((cell, "cell_contents") for cell in function.__closure__ or ())


def reads_of(module: nn.Module) -> Reads:
    """What `forward` can read, including through the methods and functions that it names."""
    reads, own = Reads(), host_class(module)
    # A child's `forward` is examined separately, but the parent may call its other methods.
    others = {host_class(child) for child in callees(module).values()}
    others = {cls for cls in others if not is_library(cls.__module__)}
    pending = list(methods_of(own, "forward"))
    while pending:
        function = pending.pop()
        if function in reads.functions:
            continue
        reads.add(function)
        named = [getattr(function, "__wrapped__", None)]
        named += [cell.cell_contents for cell in function.__closure__ or ()]
        for code in _codes(function.__code__):
            for name in code.co_names:
                named.append(function.__globals__.get(name))
                for cls in (own,) if name == "forward" else (own, *others):
                    pending += methods_of(cls, name)
        pending += (f for f in named if inspect.isfunction(f) and not is_library(f.__module__))
    return reads


def globals_of(function: FunctionType) -> list[str]:
    """The globals that it uses. An attribute that shares a global's name does not count."""
    return _operands(function, {"LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"})


def imports_of(function: FunctionType) -> list[str]:
    """The Python modules that it imports in its body."""
    return _operands(function, {"IMPORT_NAME"})


def _operands(function: FunctionType, operations: set[str]) -> list[str]:
    steps = (step for code in _codes(function.__code__) for step in dis.get_instructions(code))
    return sorted({step.argval for step in steps if step.opname in operations})


def methods_of(cls: type, name: str) -> Iterator[FunctionType]:
    """Every definition of the method in the class's MRO, since `super()` reaches the later ones."""
    for base in cls.__mro__:
        if base is not nn.Module and name in vars(base):
            member = vars(base)[name]
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if inspect.isfunction(function):
                yield function


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
