"""Tells whether a fused op may replace a call of a module."""

from torch import nn

from dass_kernels.torch_internals import has_global_hooks, is_hooked


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` runs `kind.forward` alone: no override, and no hook."""
    return type(module).forward is kind.forward and not is_hooked(module) and not has_global_hooks()
