"""One call of the user's function: its arguments, and the modes in which it runs."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from dass_kernels import dispatch
from dass_kernels.gpu.arguments import tf32_switches
from dass_kernels.guards.state import is_plain_value
from dass_kernels.torch_internals import (
    are_parametrizations_cached,
    count_dispatch_modes,
    has_global_hooks,
    is_in_backward,
    is_transformed,
    saved_tensors_hooks,
)


class Tree:
    """Nested tuples, lists and dicts, split into a hashable `form` and what the form points to."""

    def __init__(self, value: Any) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        self.form = self._form_of(value)

    def _form_of(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if isinstance(value, Tensor):
            return Tensor, _index_in(self.tensors, value)
        if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
            return kind, tuple(map(self._form_of, value))
        if kind is dict:
            return dict, tuple(map(self._form_of, value.items()))
        if is_plain_value(value) or kind is torch.Size:
            # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
            return None, value, kind, repr(value)
        return object, _index_in(self.objects, value)


def build(form: tuple[Any, ...], tensors: Sequence[Tensor], objects: Sequence[Any] = ()) -> Any:
    """The value that has this `Tree.form`."""
    kind, content = form[:2]
    if kind is None:
        return content
    if kind is Tensor or kind is object:
        return (tensors if kind is Tensor else objects)[content]
    return getattr(kind, "_make", kind)([build(item, tensors, objects) for item in content])


def _index_in(found: list[Any], value: Any) -> int:
    """A value that is passed twice stays one value, since code may ask whether `key is query`."""
    for index, other in enumerate(found):
        if other is value:
            return index
    found.append(value)
    return len(found) - 1


class Call(Tree):
    """Calls of one `kind` differ only in their tensors' `sizes` and values."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        super().__init__((args, kwargs))
        self.function, self.args, self.kwargs = function, args, kwargs
        types = tuple([(type(x), x.dtype, x.device, x.requires_grad) for x in self.tensors])
        self.kind: Hashable = self.form, types, _modes()
        self.sizes = tuple(
            [(x.shape, x.stride()) if is_ordinary(x) else None for x in self.tensors]
        )

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def run_on(self, tensors: Sequence[Tensor]) -> Any:
        """Runs with other tensors in place of the call's own."""
        args, kwargs = build(self.form, tensors, self.objects)
        return self.function(*args, **kwargs)


def is_ordinary(x: Tensor) -> bool:
    """Whether `x` is a block of memory with strides, and no more."""
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x.is_nested


def _modes() -> Hashable:
    """The switches that decide which kernels a call launches."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        tf32_switches(),
        dispatch.requested(),
        (cudnn.enabled, cudnn.deterministic, cudnn.benchmark),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
    )


def is_observed() -> bool:
    """Whether something around the call must see each op or module, as a tracer does."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or count_dispatch_modes() > 0
        or is_transformed()
        or has_global_hooks()
        or torch.is_anomaly_enabled()
        or are_parametrizations_cached()
        # Checkpointing runs the call with these hooks, and again in the backward pass.
        or saved_tensors_hooks() is not None
        or is_in_backward()
    )
