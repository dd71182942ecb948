"""The last real call before a recording. It finds refusals, and what the recording must hold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dass_kernels.guards.refusals import first_line
from dass_kernels.replay.calls import Call, Tree, build, is_ordinary
from dass_kernels.replay.capture import Recorder
from dass_kernels.replay.scope import Scope
from dass_kernels.replay.watching import WAITS, Watch
from dass_kernels.torch_internals import storage_id

# Each has a backward graph of its own.
MAX_TRAINED = 16


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(x: Tensor) -> "Layout":
        """That of a dense copy of `x`, whose axes are in the same order in memory."""
        return Layout(tuple(x.shape), torch.empty_like(x, device="meta").stride(), x.dtype)


class Trial:
    """What a watched call has shown.

    Attributes:
        reason: Why it cannot be recorded, or None.
        form: The `Tree.form` of its result.
        layouts: The layout of each tensor in the result.
        trained: The results that need a gradient, by their index.
        used: The results that the user's backward pass has since given a gradient.
        read: The tensors that it may have read, which must live as long as its graphs.
    """

    def __init__(self) -> None:
        self.reason: str | None = None
        self.form: tuple[Any, ...] = ()
        self.layouts: list[Layout] = []
        self.trained: frozenset[int] = frozenset()
        self.read: list[Tensor] = []
        self.used: set[int] = set()

    def run(self, call: Call, scope: Scope, recorder: Recorder) -> Any:
        """Returns the function's own result, on the real autograd graph."""
        self.read = scope.readable()
        watch = Watch(scope.device, [storage_id(x) for x in (*self.read, *call.tensors)])
        tensors = [_view(x) for x in call.tensors]
        with scope.swapped(_view) as parameters:
            with (
                recorder.reporting_waits(lambda: watch.refuse(WAITS)),
                watch.tracing(scope.generators, scope.files),
                watch,
            ):
                result = call.run_on(tensors)
            # An assignment to `weight.data` has reached only the view.
            for parameter, view in zip(scope.parameters, parameters, strict=True):
                if view.data_ptr() != parameter.data_ptr():
                    parameter.data = view.data
        tree = Tree(result)
        self.reason = watch.reason or _fault_in(tree, scope.device)
        if self.reason is not None:
            return result
        self.form, self.layouts = tree.form, [Layout.of(y) for y in tree.tensors]
        leaves = [x for x in (*tensors, *parameters) if x.requires_grad]
        outputs = {index: y for index, y in enumerate(tree.tensors) if y.requires_grad}
        self.trained = frozenset(outputs)
        if len(outputs) > MAX_TRAINED:
            self.reason = f"it returns over {MAX_TRAINED} tensors that need gradients; stack them"
        elif outputs and not torch.is_grad_enabled():
            self.reason = "it returns a tensor that needs a gradient, under no_grad"
        elif outputs:
            self.reason = _other_leaf([*outputs.values()], leaves)
            self.reason = self.reason or _try_backward([*outputs.values()], leaves, watch, recorder)
        if self.reason is not None or len(outputs) < 2:
            return result
        # A hook on the result itself would also fire if the loss is computed from that result.
        results = [y.clone() for y in tree.tensors]
        for index in outputs:
            results[index].register_hook(lambda _, index=index: self.used.add(index))
        return build(tree.form, results)


def _other_leaf(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> str | None:
    """Names a tensor whose gradient a replay would lose, if there is one."""
    seen: set[Any] = {None, *(leaf.grad_fn for leaf in leaves)}
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(y).node for y in outputs]
    while pending:
        if (node := pending.pop()) in seen:
            continue
        if hasattr(node, "variable"):
            return (
                f"a tensor of shape {tuple(node.variable.shape)} needs a gradient, but the "
                "function does not take it from a module or an argument"
            )
        seen.add(node)
        pending += (earlier for earlier, _ in node.next_functions)
    return None


def _view(x: Tensor) -> Tensor:
    """Gradients pass through this to `x`, but a backward pass can stop here, before `x`'s hooks."""
    return x.view_as(x) if x.requires_grad and torch.is_grad_enabled() else x


def _fault_in(result: Tree, device: torch.device) -> str | None:
    if result.objects:
        return f"it returns a {type(result.objects[0]).__name__}, and not only tensors"
    if not all(y.device == device and is_ordinary(y) for y in result.tensors):
        return f"it returns a tensor that is not a dense one on {device}"
    return None


def _try_backward(
    outputs: list[Tensor], leaves: list[Tensor], watch: Watch, recorder: Recorder
) -> str | None:
    """An extra backward pass, which changes no gradient. It also compiles and checks kernels."""
    watch.is_forward = False
    try:
        with (
            recorder.reporting_waits(lambda: watch.refuse(WAITS)),
            torch.autocast(outputs[0].device.type, enabled=False),
            watch.tracing(()),
            watch,
        ):
            ones = [torch.ones_like(y) for y in outputs]
            torch.autograd.grad(outputs, leaves, ones, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        return f"its backward pass cannot be run separately ({first_line(error)})"
    return watch.reason
