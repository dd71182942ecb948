"""Guards all that a function can reach.

`accelerate` skips one module's `forward`, and reads its tensors anew on each call. A graph skips
all Python code, and holds the addresses of its tensors. So this walk also follows code through any
object, and refuses what it cannot guard.
"""

import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dass_kernels.guards.checks import AttributesGuard, Guard, IdentityGuard
from dass_kernels.guards.modules import host_class, is_library
from dass_kernels.guards.reads import Reads, globals_of, imports_of, methods_of, reads_of
from dass_kernels.guards.refusals import Refusal
from dass_kernels.guards.state import State, Walk, is_generator, is_plain_value
from dass_kernels.replay.calls import is_ordinary
from dass_kernels.replay.checks import (
    AddressGuard,
    AllGuard,
    ContentsGuard,
    CountGuard,
    SameGuard,
    contents_of,
)
from dass_kernels.torch_internals import (
    BUFFERS,
    PARAMETERS,
    is_compiled,
    is_hooked,
    own_tensors,
    version_of,
)

_MAX_FUNCTIONS, _MAX_HOST_BYTES = 1000, 2**16
# Python or torch calls these methods, although the caller's code does not name them.
_OPERATORS = "add sub mul truediv pow matmul"
_PROTOCOLS = (
    "call getattr getitem contains iter len bool int float index neg lt le gt ge enter exit"
)
_UNNAMED = {
    "forward",
    "backward",
    *(f"__{name}__" for name in _PROTOCOLS.split()),
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")),
}
_CACHED = type(functools.cache(len))
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__"}
# The wrappers work in Python on each call, and an RNN moves its weights when they are swapped.
_UNRECORDED = (nn.DataParallel, nn.parallel.DistributedDataParallel, nn.RNNBase)


class Reach(Walk):
    """Walks from `roots`, each of which the user knows by its key.

    Attributes:
        state: The guards.
        modules: The modules that were found, inside the model or not.
        tensors: The tensors that were found.
        generators: The random generators on the host that were found.
        caches: The functions under `functools.cache` that were found.
    """

    max_depth, max_items, reads_rates = 32, 4096, False

    def __init__(self, roots: dict[str, Any], device: torch.device) -> None:
        self.device, self.paths, self.outside = device, {}, {}
        # The names in all of the user's code. Any object may be passed to any function.
        self.code = Reads()
        self.reads = self._reads_of
        self._forwards: dict[type, Reads] = {}
        self._classes: set[type] = set()
        self._instantiated: set[type] = set()
        # Each function that is found may name more attributes of the objects already visited.
        known = None
        while known != (known := (len(self.code.functions), len(self.code.names))):
            self._walk(roots)
        if any("backward" in function.__code__.co_names for function in self.code.functions):
            raise Refusal("it calls `backward` itself")

    def _walk(self, roots: dict[str, Any]) -> None:
        self.state, self._seen = State(), dict[int, Any]()
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        self.caches: list[Any] = []
        places: list[tuple[Any, str]] = [(roots, name) for name in roots]
        visited, followed = set(), 0
        while places:
            for holder, name in places:
                if (id(holder), name) not in visited:
                    visited.add((id(holder), name))
                    value = holder.get(name) if isinstance(holder, dict) else holder.cell_contents
                    self.state.outside.append((holder, name, self.value(value, name, set(), 1)))
            places = [place for f in self.code.functions[followed:] for place in _places_of(f)]
            followed = len(self.code.functions)
        # Globals change most often, so a check that will fail fails early.
        self.state.outside.reverse()
        # A class without an instance is there to be called.
        for cls in self._classes - self._instantiated:
            self._follow_methods(cls, _CONSTRUCTORS)

    def value(
        self, value: Any, path: str | None, names: set[str], depth: int, skipped: bool = False
    ) -> Guard:
        names, path = self.code.names | self.code.strings, path or ""
        is_container = isinstance(value, list | tuple | deque | Mapping | set | frozenset)
        if depth > self.max_depth or (is_container and len(value) > self.max_items):
            raise Refusal(f"`{path[:80]}` holds too much to check on each call")
        if isinstance(value, str) and "getattr" in names:
            self.code.names.add(value)
        if is_container:
            # A subclass of dict or list may have attributes beside its items.
            own = sorted(
                n for n in names.intersection(getattr(value, "__dict__", ())) if n[0] != "_"
            )
            items = super().value(value, path, names, depth)
            return AllGuard([items, self.parts(value, own, path, names, depth)])
        if is_plain_value(value):
            return super().value(value, path, names, depth)
        if hasattr(type(value), "__array_interface__") or (
            isinstance(value, Tensor) and value.is_cpu and self.device.type != "cpu"
        ):
            if value.nbytes > _MAX_HOST_BYTES:
                raise Refusal(f"`{path}` is on the host, and too large to check on each call")
            self.tensors += [value] if isinstance(value, Tensor) else []
            return SameGuard(value, ContentsGuard(contents_of(value)))
        if inspect.ismethod(value) or inspect.isbuiltin(value):
            # Each look-up makes a new bound method.
            parts = ["__self__", "__func__" if inspect.ismethod(value) else "__name__"]
            return self.parts(value, parts, path, names, depth)
        if id(value) in self._seen:
            return IdentityGuard(value)
        self._seen[id(value)] = value
        return SameGuard(value, self._inside(value, path, names, depth))

    def _inside(self, value: Any, path: str, names: set[str], depth: int) -> Guard:
        if is_compiled(value):
            raise Refusal(f"`{path}` is compiled with torch.compile")
        if isinstance(value, Iterator):
            raise Refusal(f"`{path}` is an iterator or a file, whose position cannot be checked")
        if isinstance(value, Tensor):
            if not is_ordinary(value):
                raise Refusal(f"`{path}` is not an ordinary dense tensor")
            self.tensors.append(value)
            return AddressGuard(value.detach(), value.requires_grad, None)
        if is_generator(value):
            self.generators.append(value)
            return Guard()
        if isinstance(value, nn.Module):
            return self._module(value, path, names)
        if isinstance(value, FunctionType):
            self._follow(value)
        elif isinstance(value, type):
            self._classes.add(value)
            self._follow_methods(value, names | _UNNAMED)
        else:
            self._instantiated.update(type(value).__mro__)
        if isinstance(value, _CACHED) and value.cache_info().maxsize is None:
            self.caches.append(value)
        guard = self.parts(value, sorted(self.attributes(value, names)), path, names, depth)
        if _is_librarys_code(value) or not hasattr(value, "__dict__"):
            return guard
        return AllGuard([CountGuard({"__dict__": len(vars(value))}), guard])

    def attributes(self, value: Any, names: set[str]) -> set[str]:
        if _is_librarys_code(value):
            return set()
        if isinstance(value, ModuleType):
            return names & vars(value).keys()
        if isinstance(value, type):
            own = [base for base in value.__mro__ if not is_library(base.__module__)]
            return (names | _UNNAMED) & {name for base in own for name in vars(base)} - {"__dict__"}
        stored = set(getattr(value, "__dict__", ()))
        found = stored if names & {"vars", "__dict__"} else stored & (names | {"__wrapped__"})
        if isinstance(value, functools.partial):
            return found | {"func", "args", "keywords"}
        if isinstance(value, FunctionType):
            return found | (
                {"__code__", "__defaults__", "__kwdefaults__"} if _is_users(value) else set()
            )
        if is_library(type(value).__module__) and not stored:
            return found
        # Slots and the class's constants, which the object may come to shadow.
        for name in self.attributes(type(value), names):
            member = inspect.getattr_static(type(value), name)
            if inspect.ismemberdescriptor(member) or not hasattr(type(member), "__get__"):
                found.add(name)
        return found | {"__class__"}

    def _module(self, module: nn.Module, path: str, names: set[str]) -> Guard:
        cls = host_class(module)
        if is_hooked(module):
            raise Refusal(f"`{path}` has a hook")
        if isinstance(module, _UNRECORDED):
            raise Refusal(f"`{path}` is a {cls.__name__}, which is not recorded")
        self.modules.append(module)
        self._instantiated.update(cls.__mro__)
        self._follow_methods(cls, names | _UNNAMED)
        # Code also reads these without naming them, as through `parameters()`.
        names = names | {"training", *own_tensors(module)}
        if any(base.__module__.startswith("dass_kernels.") for base in cls.__mro__):
            names |= {name for name in vars(module) if not name.startswith("_")}
        guard = self.module(module, path, names, skipped=True)
        assert isinstance(guard, AttributesGuard)
        guard.attributes.append(("__class__", IdentityGuard(type(module))))
        if type(module) is not cls:
            # A kernel of `accelerate` may assume a tensor's values, as it does a window mask's.
            for _, each in guard.attributes:
                if isinstance(each, SameGuard) and isinstance(each.inside, AddressGuard):
                    tensor = each.expected
                    if not (isinstance(tensor, nn.Parameter) or tensor.is_inference()):
                        each.inside.version = version_of(tensor)
        lengths = {
            place: len(getattr(module, place)) for place in ("__dict__", PARAMETERS, BUFFERS)
        }
        return AllGuard([CountGuard(lengths), guard])

    def _reads_of(self, module: nn.Module) -> Reads:
        """Only names. This walk follows the functions itself."""
        if (cls := host_class(module)) not in self._forwards:
            self._forwards[cls] = reads_of(module)
        own = self._forwards[cls]
        return Reads(own.names | own.strings)

    def _follow_methods(self, cls: type, names: set[str]) -> None:
        for name in sorted(names & {name for base in cls.__mro__ for name in vars(base)}):
            for method in methods_of(cls, name):
                self._follow(method)

    def _follow(self, function: Any) -> None:
        if is_compiled(function):
            raise Refusal(f"`{function.__name__}` is compiled with torch.compile")
        if isinstance(function, FunctionType) and function not in self.code.functions:
            if _is_users(function):
                self.code.add(function)
            if len(self.code.functions) > _MAX_FUNCTIONS:
                raise Refusal("it reaches too much Python code to check on each call")
            self._follow(getattr(function, "__wrapped__", None))


def _is_librarys_code(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return is_library(value.__name__)
    return isinstance(value, type) and all(is_library(base.__module__) for base in value.__mro__)


def _is_users(function: FunctionType) -> bool:
    """A library's decorator copies `__module__` from the user's function, but not the globals."""
    return not is_library(function.__globals__.get("__name__"))


def _places_of(function: FunctionType) -> Iterator[tuple[Any, str]]:
    """(A dict or a cell, name) for each value that the function takes from outside."""
    # A name that has no value yet is guarded too, as None.
    yield from ((function.__globals__, name) for name in globals_of(function))
    yield from ((sys.modules, name) for name in imports_of(function))
    for cell, name in zip(function.__closure__ or (), function.__code__.co_freevars, strict=True):
        try:
            _ = cell.cell_contents
        except ValueError:
            continue  # The variable has no value yet, so the function cannot have read it.
        yield cell, name
