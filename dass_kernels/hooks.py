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


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it runs more than its class's `forward`."""
    return (
        "forward" in module.__dict__
        or (
            len(module._forward_pre_hooks)
            + len(module._forward_hooks)
            + len(module._backward_pre_hooks)
            + len(module._backward_hooks)
        )
        > 0
    )


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """It runs the `forward` of that class, and no hook watches it."""
    return type(module).forward is kind.forward and not is_hooked(module) and not has_global_hooks()
