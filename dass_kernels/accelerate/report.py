"""What `accelerate` did."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from dass_kernels import dispatch
from dass_kernels.accelerate.leftovers import layers_of, lineage, unmentioned
from dass_kernels.accelerate.patching import MIXES_VIDEOS
from dass_kernels.accelerate.survey import Outcome, Survey
from dass_kernels.accelerate.tallies import TALLIES
from dass_kernels.gpu.variant import Variant
from dass_kernels.guards.modules import host_class, join

# The table leaves out a limit that only the shortest clips would meet.
_NOTABLE_FRAMES = 100


@dataclass(frozen=True)
class Fused:
    """One fused layer.

    Attributes:
        kind: "residual layer", "causal layer", "dual layer", "attention layer" or "LTAM".
            A layer that is fused in parts lists them, as in "conv block and window attention".
        backend: The backend for the model's current device and dtype, or None if the model's own
            code runs there.
        stacked: Whether it runs as one op with the other layers of its stage.
        min_frames: With fewer frames in a batch its own code runs, because that is faster.
    """

    kind: str
    backend: str | None
    stacked: bool = False
    min_frames: int = 0


@dataclass
class Calls:
    """The calls of one fused layer so far.

    Attributes:
        fused: How many ran fused.
        unfused: How many ran the model's own code, by reason.
    """

    fused: int = 0
    unfused: dict[str, int] = field(default_factory=dict)


@dataclass(repr=False)
class Report:
    """What `accelerate` did. Printing it gives a table.

    Keys are names from `model.named_modules()`. A layer that is not a module of its own is listed
    under the name of its first convolution.

    Attributes:
        accelerated: The `kind`, `backend` and `stacked` flag of each fused layer.
        refused: The reason why each refused layer was left as it is.
        notes: Stages whose layers are fused only one by one, and faults found in the model.
    """

    accelerated: dict[str, Fused] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    # For each entry, the name of its first fused part, whose calls are counted.
    _parts: dict[str, str] = field(default_factory=dict)
    # Parents come before their children.
    _patched: dict[str, tuple[nn.Module, Outcome]] = field(default_factory=dict)

    @property
    def calls(self) -> dict[str, Calls]:
        """For each fused layer, how many of its calls have run fused, and why others have not."""
        found = {part: Calls() for part in self._parts.values()}
        for name, (module, outcome) in self._patched.items():
            tally = TALLIES[module]
            for index, plan in enumerate(outcome.plans):
                # With other arguments, a whole layer may be fused in parts.
                fused = {
                    outer for path in plan.program.fused for outer in lineage(join(name, path))
                }
                for layer in found.keys() & (fused - set(lineage(name)) | fused & {name}):
                    found[layer].fused += tally.fused[index]
                    # A stage that runs its own code calls its layers, which then decide again.
                    found[layer].unfused = dict(tally.unfused)
        return {name: found[part] for name, part in self._parts.items()}

    def undo(self) -> None:
        """Restores each module's original class. Copies made in the meantime stay accelerated."""
        for module, _ in self._patched.values():
            if not is_parametrized(module):
                module.__class__ = host_class(module)

    def __repr__(self) -> str:
        count, calls = len(self.accelerated), self.calls
        fused = {name: _cells(layer) for name, layer in self.accelerated.items()}
        refused = {name: (reason,) for name, reason in self.refused.items()}
        notes = {name: (note,) for name, note in (self.notes | self._unstacked(calls)).items()}
        parts = [f"Fused {count} layer{'s' * (count != 1)}, refused {len(self.refused)}."]
        ran = sum(layer.fused for layer in calls.values())
        if total := ran + sum(sum(layer.unfused.values()) for layer in calls.values()):
            parts[0] += f" So far, {ran} of {total} calls of the fused layers ran fused."
        parts += _table(("Fused", "Count", "As", "Backend"), fused.items())
        parts += _table(("Ran unfused", "Count", "Calls", "Why"), _unfused_rows(calls))
        parts += _table(("Refused", "Count", "Why"), refused.items())
        parts += _table(("Note on", "Count", ""), notes.items())
        return "\n\n".join(parts)

    def _unstacked(self, calls: dict[str, Calls]) -> dict[str, str]:
        """A note on each stage that ran its own code, unless its layers' rows give the reason."""
        told = {reason for layer in calls.values() for reason in layer.unfused}
        notes = {}
        for name, (module, _) in self._patched.items():
            reasons = Counter({r: n for r, n in TALLIES[module].unfused.items() if r not in told})
            if reasons and name not in calls:
                because = "; ".join(reasons)
                notes[name] = f"{reasons.total()} of its calls ran its own code, because {because}"
        return notes


def _cells(layer: Fused) -> tuple[str, str]:
    limit = f", from {layer.min_frames} frames" * (layer.min_frames >= _NOTABLE_FRAMES)
    return layer.kind + ", stacked" * layer.stacked + limit, layer.backend or "none"


def _unfused_rows(calls: dict[str, Calls]) -> Iterable[tuple[str, tuple[str, ...]]]:
    for name, layer in calls.items():
        total = layer.fused + sum(layer.unfused.values())
        yield from ((name, (f"{n} of {total}", reason)) for reason, n in layer.unfused.items())


def _table(
    header: tuple[str, ...], entries: Iterable[tuple[str, tuple[str, ...]]]
) -> Iterable[str]:
    """Entries share a row if their cells are equal and their names differ only in numbers."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, cells in entries:
        groups.setdefault((re.sub(r"(?<![^._])\d+\b", "*", name), *cells), []).append(name)
    rows = [
        ((pattern if len(names) > 1 else names[0]) or "(the model)", str(len(names)), *cells)
        for (pattern, *cells), names in groups.items()
    ]
    if rows:
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        yield "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))


def report_of(model: nn.Module, survey: Survey) -> Report:
    report, absorbed = Report(), set[str]()
    parameter = next(model.parameters(), torch.empty(0))
    choice = dispatch.explain(parameter.device, parameter.dtype)
    # Visit parents first, because only a stage knows whether its layers are stacked.
    for name, module in model.named_modules():
        if (outcome := survey.outcomes.get(module)) is None:
            continue
        if outcome.patched:
            report._patched[name] = module, outcome
        if (reason := survey.bypassed.get(module)) and name not in absorbed:
            report.refused[name] = f"with the arguments that its parent passes, {reason}"
        elif outcome.patched and name not in absorbed:
            program = outcome.plans[0].program
            absorbed |= {join(name, path) for path in program.inlined}
            for path, kind in program.fused.items():
                backend = _backend(choice.backend, kind, program.widths.get(path), parameter)
                fewest = program.min_frames if parameter.is_cpu else 0
                layer = Fused(kind, backend, path in program.stacked, fewest)
                report.accelerated.setdefault(join(name, path), layer)
        if name not in absorbed and (name not in report.accelerated or outcome.patched):
            report.refused |= {join(name, path): why for path, why in outcome.refused.items()}
        if outcome.has_fused_layers and name not in absorbed:
            report.notes[name] = f"its layers are fused only one by one, because {outcome.failure}"
        if any(plan.mixes_videos for plan in outcome.plans):
            report.notes[name] = MIXES_VIDEOS
    others = unmentioned(model, survey, report.accelerated, report.refused)
    _join_parts(report, model, others)
    if report.accelerated and choice.backend == "reference":
        report.notes[""] = f"the model runs its own code for now, and is no slower: {choice.reason}"
    return report


def _join_parts(report: Report, model: nn.Module, more_refused: dict[str, str]) -> None:
    """Leaves one entry for each layer in each of the two lists."""
    parts = report.accelerated
    whole = [name for name, part in parts.items() if part.kind.endswith(("layer", "LTAM"))]
    layer_of, kinds, reasons = layers_of(model, whole), defaultdict(list), defaultdict(list)
    for name, part in parts.items():
        kinds[layer_of(name)].append(part.kind)
        report._parts.setdefault(layer_of(name), name)
    report.accelerated = {
        name: replace(parts[part], kind=" and ".join(dict.fromkeys(kinds[name])))
        for name, part in report._parts.items()
    }
    for name, reason in (*report.refused.items(), *more_refused.items()):
        reasons[layer_of(name)].append(reason)
    report.refused = {name: "; ".join(dict.fromkeys(own)) for name, own in reasons.items()}


def _backend(preferred: str, kind: str, width: int | None, parameter: torch.Tensor) -> str | None:
    if preferred != "cuda":
        return None if preferred == "reference" else preferred
    if "attention" in kind:
        return "triton"
    if width is None or dispatch.requested():
        return preferred
    variant = Variant("dilated_stack", parameter.dtype, parameter.dtype, (width,), ("last",))
    return dispatch.fastest_first(variant, parameter.device)[0][0]
