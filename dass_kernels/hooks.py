"""Whether a module's `forward` can be left out without anyone noticing."""

from torch import nn
from torch.nn.modules import module as torch_module


def has_global_hooks() -> bool:
    return (
        len(torch_module._global_forward_hooks)
        + len(torch_module._global_forward_pre_hooks)
        + len(torch_module._global_backward_hooks)
        + len(torch_module._global_backward_pre_hooks)
    ) > 0


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """It runs the `forward` of that class, and no hook watches it."""
    hooks = (
        len(module._forward_hooks)
        + len(module._forward_pre_hooks)
        + len(module._backward_hooks)
        + len(module._backward_pre_hooks)
    )
    is_replaced = type(module).forward is not kind.forward or "forward" in module.__dict__
    return hooks == 0 and not is_replaced and not has_global_hooks()
