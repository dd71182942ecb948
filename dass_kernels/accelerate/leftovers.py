"""Completes the list of what was not fused, so that it has one entry for each such layer."""

import dis
from collections.abc import Callable, Collection, Iterator
from types import FunctionType

from torch import nn

from dass_kernels.accelerate.errors import forward_line, located
from dass_kernels.accelerate.survey import Survey
from dass_kernels.guards.modules import describe, host_class, is_container, is_hosts_own, join

_TORCHS_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_PRODUCTS = {"bmm", "baddbmm", "matmul", "einsum", "@"}


def unmentioned(
    model: nn.Module, survey: Survey, fused: Collection[str], refused: dict[str, str]
) -> dict[str, str]:
    """A reason for each temporal convolution and each attention that has no entry so far."""
    modules, found = dict(model.named_modules()), {}
    traced = {
        join(name, path)
        for name, module in modules.items()
        if module in survey.outcomes and survey.outcomes[module].patched
        for path in survey.outcomes[module].plans[0].program.convolutions
    }
    for name, module in modules.items():
        if is_container(module) or any(outer in fused for outer in lineage(name)):
            continue
        told = [refused[outer] for outer in lineage(name) if outer in refused]
        callers = [modules[outer] for outer in lineage(name)]
        line = next(filter(None, map(forward_line, callers)), None)
        if isinstance(module, nn.Conv1d):
            if module.kernel_size[0] > 1 and not told and name not in traced:
                failures = [survey.outcomes[c].failure for c in callers if c in survey.outcomes]
                lone = f"it has {describe(module)} in code that was not recorded"
                found[name] = next(filter(None, failures), located(lone, line))
        elif not any("attention" in reason for reason in told):
            if isinstance(module, nn.MultiheadAttention):
                found[name] = located("its attention is torch's, over the whole video", line)
            elif is_hosts_own(module) and (where := _attention_in(module, survey)):
                found[name] = located("its attention has no fused form", where)
    return found


def _attention_in(module: nn.Module, survey: Survey) -> str | None:
    """The line at which the module's own code attends, judging by the functions that it names."""
    for function in survey.reads_of(module).functions:
        lines = _named_at(function)
        if lines.keys() & _PRODUCTS and "softmax" in lines:
            return lines["softmax"]
        for name in lines.keys() & _TORCHS_ATTENTION:
            return lines[name]
    return None


def _named_at(function: FunctionType) -> dict[str, str]:
    return {
        op.argrepr if op.opname == "BINARY_OP" else str(op.argval): (
            f"{function.__code__.co_filename}:{op.positions.lineno}"
        )
        for op in dis.get_instructions(function)
        if op.positions and op.opname != "LOAD_CONST"
    }


def layers_of(model: nn.Module, whole: Collection[str]) -> Callable[[str], str]:
    """A function from a module's name to that of its layer: the smallest repeated block around it.

    `whole` has the layers that are known already. A module outside any layer is its own.
    """
    containers = {
        name: list(module.named_children())
        for name, module in model.named_modules()
        if is_container(module) or isinstance(module, nn.Sequential)
    }
    blocks = {
        join(name, key)
        for name, items in containers.items()
        for key, item in items
        if _is_block(item, [sibling for _, sibling in items])
    }
    holders = {outer for name in (*blocks, *whole) for outer in lineage(name) if outer != name}
    layers = blocks - holders
    return lambda name: next((outer for outer in lineage(name) if outer in layers), name)


def _is_block(item: nn.Module, siblings: list[nn.Module]) -> bool:
    kinds = [host_class(sibling) for sibling in siblings]
    is_repeated = kinds.count(host_class(item)) > 1 or len(kinds) == 1
    holds_weights = any(next(child.parameters(), None) is not None for child in item.children())
    return is_repeated and holds_weights and not isinstance(item, nn.Conv1d)


def lineage(name: str) -> Iterator[str]:
    """The name of a module, and then those of the modules around it."""
    parts = name.split(".") if name else []
    return (".".join(parts[:count]) for count in range(len(parts), -1, -1))
