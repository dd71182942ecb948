"""Helpers that inspect the modules of the host, which is the user's model."""

import sys
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from dass_kernels.torch_internals import forward_pre_hooks, is_hooked

# pytest rewrites each `assert` to call its own code.
_LIBRARIES = {"torch", "numpy", "einops", "dass_kernels", "_pytest", *sys.stdlib_module_names}


def host_class(module: Any) -> Any:
    """The class that `module` had before any patch."""
    return getattr(type(module), "_dass_host", type(module))


def is_library(name: str | None) -> bool:
    """Whether a Python module of this name holds none of the host's own code."""
    return name is not None and name.partition(".")[0] in _LIBRARIES


def is_hosts_own(module: nn.Module) -> bool:
    return not is_library(host_class(module).__module__)


def is_container(module: nn.Module) -> bool:
    """Whether `module` has no `forward`, like a ModuleList."""
    return host_class(module).forward is nn.Module.forward


def callees(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The children that `module` can call, by path. A container is replaced by its own children."""
    found: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        path = join(prefix, name)
        found |= callees(child, path) if is_container(child) else {path: child}
    return found


def join(*names: str) -> str:
    return ".".join(filter(None, names))


def describe(module: nn.Module) -> str:
    """Names a child that prevents fusion, for the report."""
    makers = (type(hook).__module__ for hook in forward_pre_hooks(module))
    if is_parametrized(module) or any(maker.startswith("torch.nn.utils") for maker in makers):
        return "a weight norm or other parametrisation"
    name: str = host_class(module).__name__
    return f"a hook on {name}" if is_hooked(module) else name
