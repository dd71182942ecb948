"""Calls the children of a module that cannot pass their weights to one op.

One op skips the children's calls. That is right only if no child has a hook (which is how
`weight_norm`, `spectral_norm` and `prune` work) or a parametrisation, and none was replaced.
"""

import inspect
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.func import functional_call

from dass_kernels.ops.checks import times_mask
from dass_kernels.reference.padding import zero_padding
from dass_kernels.torch_internals import constant_under_compile, is_plain

# Stands for arguments that no class's `forward` names.
_ANY = "**"
# Weak, because each parametrised module has a class of its own.
_known: WeakKeyDictionary[type, tuple[str, ...]] = WeakKeyDictionary()


def call(
    child: nn.Module,
    x: Tensor,
    lengths: Tensor | None,
    mask: Tensor | None = None,
    parameters: dict[str, Tensor] | None = None,
    **options: Any,
) -> Tensor:
    """Calls a child, which may have been replaced by any module.

    The child gets the arguments that its `forward` names. If it lacks `lengths` or `mask`, they are
    applied around it. `parameters` stand in for the child's own, by name.
    """
    if isinstance(child, nn.Sequential) and is_plain(child, nn.Sequential) and not parameters:
        for part in child:
            x = call(part, x, lengths, mask, **options)
        return x
    takes = _arguments_of(child)
    given = {name: value for name, value in options.items() if name in takes}
    if mask is not None and "mask" in takes:
        given["mask"], mask = mask, None
    if lengths is not None and "lengths" in takes:
        given["lengths"], lengths = lengths, None
    x = zero_padding(x, lengths)
    y = functional_call(child, parameters, (x,), given) if parameters else child(x, **given)
    return zero_padding(times_mask(y, mask), lengths)


def _arguments_of(child: nn.Module) -> tuple[str, ...]:
    names = _arguments_of_class(type(child))
    # A wrapper, such as torch.compile's, passes its arguments on to the module inside.
    if _ANY in names and len(inner := list(child.children())) == 1:
        return names + _arguments_of(inner[0])
    return names


@constant_under_compile
def _arguments_of_class(kind: type[nn.Module]) -> tuple[str, ...]:
    """A `forward` with `**kwargs` also takes its parent's arguments."""
    if (names := _known.get(kind)) is None:
        names = ()
        for owner in kind.__mro__:
            if owner is nn.Module:
                names += (_ANY,)
                break
            if "forward" in vars(owner):
                own = inspect.signature(vars(owner)["forward"]).parameters
                names += tuple(own)
                if all(argument.kind != argument.VAR_KEYWORD for argument in own.values()):
                    break
        _known[kind] = names
    return names
