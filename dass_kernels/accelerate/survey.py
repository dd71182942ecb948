"""Walks a model from its leaves up, and probes each module that could get faster."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized

from dass_kernels.accelerate import calls
from dass_kernels.accelerate.attention import ATTENTION
from dass_kernels.accelerate.computed import computed_names
from dass_kernels.accelerate.errors import forward_line, located, reason_of
from dass_kernels.accelerate.plans import Plan
from dass_kernels.accelerate.probing import DoesNotRun, Prober
from dass_kernels.accelerate.twin import probing
from dass_kernels.guards.modules import (
    callees,
    describe,
    host_class,
    is_container,
    is_hosts_own,
)
from dass_kernels.guards.reads import Reads, reads_of
from dass_kernels.guards.refusals import Refusal
from dass_kernels.torch_internals import is_hooked, own_tensors

# A recording traces into these torch modules, and keeps any other as a call.
_RECORDED = (
    *(nn.Conv1d, nn.Dropout, nn.ReLU, nn.Identity, nn.Sequential, nn.Softmax, nn.Unfold),
    *(nn.ConstantPad1d, nn.ZeroPad1d, nn.ConstantPad2d, nn.ZeroPad2d),
    *(nn.ReplicationPad1d, nn.ReflectionPad1d, nn.CircularPad1d),
    *(nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.ELU, nn.GLU),
)


class Role(Enum):
    """What a module is to its parent. The parent's recording traces into the first three roles."""

    PART = auto()  # possibly a part of a layer
    UNTRIED = auto()  # its arguments could not be guessed
    LAYERS = auto()  # fused, and nothing but layers
    ATTENTION = auto()
    STAGE = auto()
    REFUSED = auto()
    OTHER = auto()


@dataclass
class Outcome:
    role: Role
    plans: list[Plan] = field(default_factory=list)
    # The reason for each refusal, by path from the module.
    refused: dict[str, str] = field(default_factory=dict)
    # Why the module's probe failed, and whether its layers are fused even so.
    failure: str | None = None
    has_fused_layers: bool = False
    # The calls that its code takes but that have no fused form, and why.
    declined: list[tuple[calls.Call, str]] = field(default_factory=list)
    patched: type | None = None


class Survey:
    def __init__(self, model: nn.Module, make_class: Callable[[nn.Module, Outcome], type]) -> None:
        """`make_class` builds the subclass that a fused module is given."""
        self._make_class = make_class
        self.outcomes: dict[nn.Module, Outcome] = {}
        # Fused modules whose parents call them only in ways that are not fused, and why.
        self.bypassed: dict[nn.Module, str | None] = {}
        self._reads: dict[Any, Reads] = {}
        self._known: dict[Any, list[Outcome]] = {}
        self._probers: dict[int, Prober] = {}
        self._last_calls: dict[type, list[calls.Call]] = {}
        self._structures: set[Any] = set()
        # Helpers that stay calls, because a parent could not be recorded with their code.
        self._opaque: set[nn.Module] = set()
        with probing():
            self._visit(model, [])

    def _visit(self, module: nn.Module, outer_widths: list[int]) -> None:
        if module in self.outcomes:
            return
        self.outcomes[module] = Outcome(Role.OTHER)
        widths = _widths(module) or outer_widths
        for child in callees(module).values():
            self._visit(child, widths)
        # A parametrised module has a class of its own already, which torch edits later.
        if isinstance(module, nn.Conv1d) and (
            host_class(module).forward is nn.Conv1d.forward or computed_names(module)
        ):
            outcome = Outcome(Role.PART if module.kernel_size[0] > 1 else Role.OTHER)
        elif self._could_gain(module):
            outcome = self._reuse(module) or self._probe(module, widths)
        else:
            outcome = Outcome(Role.OTHER)
        self.outcomes[module] = outcome
        if not is_parametrized(module):
            module.__class__ = outcome.patched or host_class(module)

    def _could_gain(self, module: nn.Module) -> bool:
        if (
            is_container(module)
            or is_parametrized(module)
            or not (is_hosts_own(module) or isinstance(module, nn.Sequential))
        ):
            return False
        children = callees(module).values()
        roles = self._roles(module)
        if roles & {Role.PART, Role.UNTRIED, Role.LAYERS, Role.ATTENTION}:
            return True
        # Most modules need no probe, because their code names none of the relevant torch functions.
        own = self.reads_of(module).names
        if Role.STAGE in roles:
            return "dropout" in own or any(type(child) is nn.Dropout for child in children)
        names = own.union(*(self.reads_of(child).names for child in children))
        projects = sum(isinstance(child, nn.Conv1d) for child in children) >= 4
        unfolds = bool(names & {"unfold", "as_strided"})
        return "conv1d" in own or ("softmax" in names and (projects or unfolds))

    def _roles(self, module: nn.Module) -> set[Role]:
        return {self.outcomes[child].role for child in callees(module).values()}

    def reads_of(self, module: nn.Module) -> Reads:
        key = (host_class(module), *{host_class(child) for child in callees(module).values()})
        if key not in self._reads:
            self._reads[key] = reads_of(module)
        return self._reads[key]

    def _key(self, module: nn.Module) -> Any:
        children = self._children(module)
        return host_class(module), *((path, self.outcomes[c].role) for path, c, _ in children)

    def _reuse(self, module: nn.Module) -> Outcome | None:
        """An outcome that still holds, from an earlier survey or from a similar module."""
        known = self._known.get(self._key(module), [])
        for outcome in (*filter(None, [getattr(module, "_dass_outcome", None)]), *known):
            if "forward" not in vars(module) and any(
                p.checker.holds(module) for p in outcome.plans
            ):
                return outcome
        return None

    def _children(self, module: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module, bool]]:
        """The descendants that a recording meets, as (path, module, whether it is traced into)."""
        found = []
        for path, child in callees(module, prefix).items():
            if isinstance(child, ParametrizationList):
                continue
            found.append((path, child, self._is_recorded(child)))
            found += self._children(child, path) if found[-1][2] else []
        return found

    def _is_recorded(self, module: nn.Module) -> bool:
        role = self.outcomes[module].role
        if computed_names(module):
            return True
        if is_hooked(module) or module in self._opaque:
            return False
        if role in (Role.ATTENTION, Role.STAGE, Role.REFUSED):
            return False
        if not is_hosts_own(module):
            return host_class(module) in _RECORDED
        # Also trace into a helper without weights, or a wrapper of a 1×1 or a norm.
        return role != Role.OTHER or all(map(_is_known_part, _holders(module)))

    def _is_doubtful(self, module: nn.Module) -> bool:
        """Whether this is a helper with a norm or a buffer, which a parent need not trace into."""
        holds_more = any(own_tensors(m) and not isinstance(m, nn.Conv1d) for m in module.modules())
        is_helper = self.outcomes[module].role == Role.OTHER and is_hosts_own(module)
        return is_helper and holds_more and not computed_names(module)

    def _prober(self, module: nn.Module) -> Prober:
        if "forward" in vars(module):
            raise Refusal("its forward was replaced on the object")
        children = self._children(module)
        outcomes = {path: self.outcomes[child] for path, child, _ in children}
        return Prober(
            module,
            {path: describe(child) for path, child, recorded in children if not recorded},
            [path for path, outcome in outcomes.items() if outcome.patched],
            {
                path: functools.partial(self._plans_for, child)
                for path, child, _ in children
                if outcomes[path].role == Role.ATTENTION
            },
            self.reads_of,
            self._structures,
        )

    def _probe(self, module: nn.Module, widths: list[int]) -> Outcome:
        prober, roles = None, self._roles(module)
        if next(module.parameters(), None) is None:
            numbers = [value for value in vars(module).values() if type(value) is int]
            widths = list(dict.fromkeys([*widths[:1], 64, *(n for n in numbers if 0 < n <= 4096)]))
        try:
            prober = self._prober(module)
            plans = prober.guess(widths, self._last_calls.get(host_class(module), []))
            if plans[0].program.run:
                self._last_calls[host_class(module)] = [plan.call for plan in plans]
            outcome = self._outcome(module, plans)
            outcome.declined = prober.declined
            self._known.setdefault(self._key(module), []).append(outcome)
            self._probers[id(outcome)] = prober
        except Exception as error:
            # Any error only means that the module keeps running the host's code.
            reason = reason_of(error, module)
            helpers = {
                c for _, c, traced in self._children(module) if traced and self._is_doubtful(c)
            }
            if helpers:
                self._opaque |= helpers
                return self._probe(module, widths)
            if roles & {Role.LAYERS, Role.ATTENTION, Role.STAGE, Role.UNTRIED}:
                # Its parent knows the arguments that could not be guessed.
                role = Role.UNTRIED if isinstance(error, DoesNotRun) else Role.OTHER
                outcome = Outcome(role, failure=reason)
                outcome.has_fused_layers = bool(roles & {Role.LAYERS, Role.ATTENTION})
            else:
                role = Role.UNTRIED if isinstance(error, DoesNotRun) else Role.REFUSED
                outcome = Outcome(role, refused={"": reason})
        if prober is not None:
            self._plan_child_calls(module, prober)
        return outcome

    def _outcome(self, module: nn.Module, plans: list[Plan]) -> Outcome:
        program = plans[0].program
        refused = {path: reason_of(refusal, module) for path, refusal in program.refused.items()}
        for path, child, recorded in self._children(module):
            if not recorded and self.outcomes[child].role == Role.PART:
                refused[path] = located(f"it has {describe(child)}", forward_line(module))
        if program.run is None:
            if program.fused:
                return Outcome(Role.LAYERS if program.is_only_layers else Role.OTHER, plans)
            # A child that was refused, or is fused for other calls, has its own entry in the
            # report.
            told = {Role.REFUSED, Role.LAYERS} & self._roles(module)
            reasons = {"": next(iter(refused.values()))} if refused and not told else {}
            return Outcome(Role.REFUSED if refused else Role.OTHER, plans, reasons)
        if any(region.kind == ATTENTION for region in program.regions):
            role = Role.ATTENTION
        else:
            role = Role.LAYERS if program.is_only_layers else Role.STAGE
        outcome = Outcome(role, plans, refused)
        outcome.patched = self._make_class(module, outcome)
        return outcome

    def _plan_child_calls(self, module: nn.Module, prober: Prober) -> None:
        """Gives each fused child a plan for the call that its parent really makes."""
        while prober.child_calls:
            path, args, kwargs, frames = prober.child_calls.pop()
            child = module.get_submodule(path)
            outcome = self.outcomes[child]
            if outcome.patched is None:
                continue
            signature = calls.Signature.of(child)
            values = signature.bind(args, kwargs)
            if values is not None:
                reason = self._add_plans(child, calls.observed(signature, values, frames), values)
                self.bypassed[child] = reason and self.bypassed.get(child, reason)

    def _plans_for(self, module: nn.Module, values: list[Any], frames: int) -> list[Plan]:
        self._add_plans(module, calls.observed(calls.Signature.of(module), values, frames), values)
        return [plan for plan in self.outcomes[module].plans if plan.takes(values)]

    def _add_plans(
        self, module: nn.Module, call: calls.Call | None, values: list[Any]
    ) -> str | None:
        """Adds plans for these arguments if none covers them. Returns the reason if that fails."""
        outcome = self.outcomes[module]
        if call is None or any(plan.takes(values) for plan in outcome.plans):
            return None
        try:
            prober = self._probers.get(id(outcome)) or self._prober(module)
            plans = prober.plans(call)
        except Exception as error:
            return reason_of(error, module)
        self._plan_child_calls(module, prober)
        outcome.plans += [plan for plan in plans if plan.program.run]
        return None if plans[0].program.run else prober.declined[-1][1]


def _holders(module: nn.Module) -> list[nn.Module]:
    """The modules with parameters, leaving out those that only compute a convolution's weight."""
    if computed_names(module):
        return [module]
    own = [module] * (next(module.parameters(recurse=False), None) is not None)
    return own + [holder for child in module.children() for holder in _holders(child)]


def _is_known_part(module: nn.Module) -> bool:
    is_norm = type(module) in (nn.BatchNorm1d, nn.InstanceNorm1d)
    return is_norm or isinstance(module, nn.Conv1d | nn.LayerNorm)


def _widths(module: nn.Module) -> list[int]:
    """The likeliest widths of the module's input."""
    weights = [p for p in module.parameters() if p.dim() in (2, 3) and not nn.parameter.is_lazy(p)]
    widths = [weight.shape[1] for weight in weights]
    widths[:0] = [m.in_channels for m in module.modules() if isinstance(m, nn.Conv1d)][:1]
    # A weight norm's gains have a width of one.
    return sorted(dict.fromkeys(widths), key=lambda width: width == 1 and widths[0] != 1)[:3]
