"""Probes run on a twin of the module, so that the user's own is never called."""

import copy
import io
import math
import random
import sys
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dass_kernels import cpu, dispatch
from dass_kernels.accelerate import computed
from dass_kernels.guards.modules import host_class
from dass_kernels.guards.refusals import python_generators
from dass_kernels.torch_internals import CHILDREN, COMPILED_CALL, HOOKS, PARAMETERS


def twin_of(root: nn.Module, called: Collection[str], names: Collection[str]) -> nn.Module:
    """A float32 CPU copy of `root`, without hooks, and with random weights.

    Zero weights would hide what a module does. The children in `called` keep their weights and
    patches. Any other attribute is deep-copied only if it is among the `names` that the code uses,
    because a module may also hold a trainer or a whole data set.
    """
    paths = {id(module): path for path, module in root.named_modules()}
    kept = {id(inner) for path in called for inner in root.get_submodule(path).modules()}
    memo: dict[int, Any] = {
        id(module): object.__new__(type(module) if id(module) in kept else _class_of(module))
        for module in root.modules()
    }

    def clone(value: Any, named: bool) -> Any:
        if id(value) in paths:
            return memo[id(value)]
        if isinstance(value, Tensor):
            dtype = torch.float32 if value.is_floating_point() else value.dtype
            return value.detach().to("cpu", dtype, copy=True)
        if type(value) in (list, tuple, set):
            return type(value)(clone(item, named) for item in value)
        if type(value) is deque:
            return deque((clone(item, named) for item in value), value.maxlen)
        if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
            twin = value.copy()
            twin.update((key, clone(item, named)) for key, item in value.items())
            return twin
        return copy.deepcopy(value, memo) if named and not isinstance(value, type(sys)) else value

    for module in root.modules():
        state = {
            name: clone(value, name in names)
            for name, value in vars(module).items()
            if name not in (*HOOKS, PARAMETERS, "forward", COMPILED_CALL)
        }
        state[PARAMETERS] = {
            name: None
            if value is None
            else nn.Parameter(
                clone(value, True) if id(module) in kept else _random_like(value),
                value.is_floating_point(),
            )
            for name, value in getattr(module, PARAMETERS).items()
        }
        if id(module) not in kept and (made := computed.computed_names(module)):
            state[computed.MARK] = made
            state[CHILDREN].pop(computed.PARAMETRISATIONS, None)
            for name in made:
                state.pop(name, None)
                like = torch.empty(computed.shape_of(module, name))
                state[PARAMETERS][name] = nn.Parameter(_random_like(like))
        vars(memo[id(module)]).update(state | {name: {} for name in HOOKS})
    twin: nn.Module = memo[id(root)]
    return twin


def _class_of(module: nn.Module) -> Any:
    return computed.plain_class(module) if computed.computed_names(module) else host_class(module)


def _random_like(parameter: Tensor) -> Tensor:
    inputs = parameter.shape[1:].numel() if parameter.dim() > 1 else 16
    return torch.randn(parameter.shape) / math.sqrt(inputs)


class OnCpu(TorchFunctionMode):
    """Keeps the twin on the CPU, even if the host's `forward` names another device."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            args = (args[0], "cpu", *args[2:])
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **(kwargs or {}))


@contextmanager
def probing() -> Iterator[None]:
    """Sets up plain float32 autograd on the CPU, and restores every random generator afterwards."""
    generators, dtype = python_generators(), torch.get_default_dtype()
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, dtype)
        stack.callback(random.setstate, generators[0])
        for state in generators[1:]:
            stack.callback(sys.modules["numpy.random"].set_state, state)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(dispatch.backend("cpu" if cpu.native else "reference"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stdout(io.StringIO()))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        torch.set_default_dtype(torch.float32)
        torch.default_generator.manual_seed(0)
        yield
