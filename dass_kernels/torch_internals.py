"""Every private name of torch that the package uses. Check this file when torch is upgraded.

Functions that run on every call of an op are bound rather than wrapped, so they add no host time.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils import _python_dispatch, _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Reads what `torch.backends.cudnn.conv.fp32_precision` does, in a fifth of the time.
fp32_precision = torch._C._get_fp32_precision_getter
# `torch.cuda.current_stream` takes longer than a kernel launch. CPU builds lack this function.
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
count_dispatch_modes = torch._C._len_torch_dispatch_stack
are_func_transforms_active = torch._C._are_functorch_transforms_active
assert_async = torch._assert_async
tree_flatten = _pytree.tree_flatten
# Joins tensors into a flat one, in a third of the time that `reshape` and `cat` take from Python.
flatten_tensors = torch._C._nn.flatten_dense_tensors
# A tensor's version counter, which every in-place change increments.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")

# The attributes in which an `nn.Module` keeps its state.
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# What `module(...)` calls to run the hooks and `forward`, and what `module.compile()` stores.
CALL, COMPILED_CALL = "_call_impl", "_compiled_call_impl"
# The method that makes DataParallel's copy of a module.
REPLICATE = "_replicate_for_data_parallel"


def constant_under_compile(function: _Function) -> _Function:
    """Makes torch.compile call `function` instead of tracing it.

    `torch.compiler.assume_constant_result` does the same, but its imports take a second.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_transformed() -> bool:
    """Whether this runs under `torch.func` or forward-mode AD, which `func.linearize` uses."""
    return are_func_transforms_active() or forward_ad._current_level >= 0


def is_batched(value: object) -> bool:
    """Whether `value` stands for a batch of tensors, under `vmap` or `is_grads_batched`."""
    return isinstance(value, Tensor) and (
        torch._C._functorch.is_batchedtensor(value)
        or torch._C._functorch.is_legacy_batchedtensor(value)
    )


def any_is_lazy(values: tuple[object, ...]) -> bool:
    """Whether some tensor's memory does not hold its values, until torch's dispatcher fills it."""
    for value in values:
        if type(value) is Tensor and (value.is_neg() or value._is_zerotensor()):
            return True
    return False


def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules."""
    return (
        len(torch_module._global_forward_hooks)
        + len(torch_module._global_forward_pre_hooks)
        + len(torch_module._global_backward_hooks)
        + len(torch_module._global_backward_pre_hooks)
    ) > 0


def is_hooked(module: nn.Module) -> bool:
    """Whether calling `module` runs anything other than its class's `forward`."""
    return "forward" in module.__dict__ or count_hooks(module) > 0


def count_hooks(module: nn.Module) -> int:
    return (
        len(module._forward_pre_hooks)
        + len(module._forward_hooks)
        + len(module._backward_pre_hooks)
        + len(module._backward_hooks)
    )


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def own_tensors(module: nn.Module) -> dict[str, Tensor | None]:
    """The parameters and buffers of `module` itself, including those registered as None."""
    return {**module._parameters, **module._buffers}


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A mode that sees every op. Unlike its base, it does not take a second to import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# In a backward pass: whether it has retain_graph=True.
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
copy_each = torch._foreach_copy_


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def are_parametrizations_cached() -> bool:
    return bool(nn.utils.parametrize._cache_enabled)


def is_compiled(function: Any) -> bool:
    """Whether a function or a module has been through torch.compile."""
    own = getattr(function, "__dict__", {})
    return "_torchdynamo_orig_callable" in own or own.get(COMPILED_CALL) is not None


def composite_of(op: Any) -> Callable[..., Any] | None:
    """The code of an op that only calls other ops. Inference mode hands such ops to modes whole."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    if op.namespace == "aten" and torch._C._dispatch_has_kernel(op.name()) and has(op.name(), key):
        return lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)
    return None


def storage_id(tensor: Tensor) -> int:
    """A number that is equal for all views of one storage."""
    return int(tensor.untyped_storage()._cdata)


def saved_tensors_hooks() -> Any:
    """The active hooks on autograd's saved tensors, such as those of checkpointing, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` runs `kind.forward` alone: no override, and no hook."""
    return type(module).forward is kind.forward and not is_hooked(module) and not has_global_hooks()


def bare_weights(
    modules: Sequence[nn.Module], kinds: Sequence[type[nn.Module]]
) -> list[Any] | None:
    """The weight and bias of each convolution in turn, or None if a call would do more with them.

    Each module must run the `forward` of its kind, without a hook or a parametrisation. The caller
    asks about global hooks. This runs for every layer of every step, so it calls no helper.
    """
    tensors: list[Any] = []
    for module, kind in zip(modules, kinds, strict=True):
        state = module.__dict__
        if (
            type(module).forward is not kind.forward
            or state["_forward_pre_hooks"]
            or state["_forward_hooks"]
            or state["_backward_pre_hooks"]
            or state["_backward_hooks"]
            or "forward" in state
            or "parametrizations" in state["_modules"]
        ):
            return None
        if "weight" in (own := state["_parameters"]) and "bias" in own:
            tensors += own["weight"], own["bias"]
        elif isinstance(module, nn.Conv1d):
            # DataParallel's replicas hold their weights as plain attributes.
            tensors += module.weight, module.bias
    return tensors


def weight_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks with which `weight_norm`, `spectral_norm` and `prune` compute a module's weight."""
    hooks = forward_pre_hooks(module)
    return [hook for hook in hooks if type(hook).__module__.startswith("torch.nn.utils.")]


def tensor_name_of(hook: Any) -> str:
    """The name of the tensor that one of `weight_hooks` sets."""
    name: str = hook.name if hasattr(hook, "name") else hook._tensor_name
    return name


def has_other_forward_hooks(module: nn.Module) -> bool:
    """Whether anything but `weight_hooks` may change what the class's `forward` gives."""
    return bool(
        "forward" in module.__dict__
        or len(module._forward_pre_hooks) > len(weight_hooks(module))
        or module._forward_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def refuse_script(target: _Function) -> _Function:
    """Makes `torch.jit.script` name the way round when it meets this op or class of modules."""

    def refuse(*_: Any) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile dass_kernels' {target.__name__}. Use torch.export, "
            "which records its reference in torch's own ops, or torch.compile"
        )

    target.__prepare_scriptable__ = refuse  # type: ignore[attr-defined]
    return target
