"""Convolutions whose weight is computed on each call, as under a weight norm or pruning.

A twin holds such a weight as a plain parameter, so the matchers see an ordinary convolution. The
program then computes it as the host's module would, at each place that uses it.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from dass_kernels.guards.checks import Guard, ModuleGuard, changed
from dass_kernels.guards.code import Code
from dass_kernels.guards.modules import host_class
from dass_kernels.guards.state import Walk
from dass_kernels.torch_internals import (
    CHILDREN,
    PARAMETERS,
    count_hooks,
    tensor_name_of,
    weight_hooks,
)

# The attribute in which a twin's convolution lists its computed tensors.
MARK = "_dass_computed"
PARAMETRISATIONS = "parametrizations"


def computed_names(module: nn.Module) -> tuple[str, ...]:
    """Which of "weight" and "bias" are computed, if that is all that a convolution's hooks do."""
    if not isinstance(module, nn.Conv1d) or "forward" in module.__dict__:
        return ()
    hooks = len(weight_hooks(module))
    if hooks != count_hooks(module) or not (hooks or is_parametrized(module)):
        return ()
    return tuple([name for name in ("weight", "bias") if name not in getattr(module, PARAMETERS)])


def plain_class(module: nn.Module) -> Any:
    """The class that `module` had before any patch or parametrisation."""
    return type(module).__bases__[0] if is_parametrized(module) else host_class(module)


def shape_of(convolution: Any, name: str) -> tuple[int, ...]:
    """Reading the tensor itself would advance a spectral norm's iteration."""
    outs, ins = convolution.out_channels, convolution.in_channels // convolution.groups
    return (outs, ins, *convolution.kernel_size) if name == "weight" else (outs,)


def compute(convolution: nn.Module, name: str) -> Tensor:
    for hook in weight_hooks(convolution):
        if tensor_name_of(hook) == name:
            hook(convolution, ())
    tensor: Tensor = getattr(convolution, name)
    return tensor


@dataclass
class ComputedGuard(ModuleGuard):
    names: tuple[str, ...]

    def write_module(self, code: Code, value: str, name: str) -> None:
        expected = ", ".join(map(code.constant, (self.kind, self.names, self.children)))
        code.require(f"{code.constant(_is_computed)}({value}, {expected})", changed(name))


def _is_computed(module: nn.Module, kind: type, names: tuple[str, ...], children: int) -> bool:
    return (
        computed_names(module) == names
        and plain_class(module) is kind
        and len(getattr(module, CHILDREN)) == children + (1 if is_parametrized(module) else 0)
    )


class TwinWalk(Walk):
    """Makes guards from a twin that hold for the host, whose computed tensors are no parameters."""

    def module(self, module: nn.Module, path: str, names: set[str], skipped: bool) -> Guard:
        guard, computed = super().module(module, path, names, skipped), vars(module).get(MARK)
        if not computed or not isinstance(guard, ModuleGuard):
            return guard
        attributes = [(name, own) for name, own in guard.attributes if name not in computed]
        rest = (guard.kind, guard.methods, guard.children, computed)
        return ComputedGuard(attributes, *rest, places=guard.places)
