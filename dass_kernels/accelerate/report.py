"""What `accelerate` did."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from dass_kernels import dispatch
from dass_kernels.accelerate.patching import MIXES_VIDEOS
from dass_kernels.accelerate.survey import Survey
from dass_kernels.guards.modules import host_class, join


@dataclass(frozen=True)
class Fused:
    """One fused layer.

    Attributes:
        kind: "residual layer", "causal layer", "dual layer", "block attention" or "LTAM".
        backend: The backend for the model's current device and dtype, or None if the model's own
            code runs there.
        stacked: Whether it runs as one op with the other layers of its stage.
    """

    kind: str
    backend: str | None
    stacked: bool = False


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
    _patched: list[nn.Module] = field(default_factory=list)

    def undo(self) -> None:
        """Restores each module's original class. Copies made in the meantime stay accelerated."""
        for module in self._patched:
            module.__class__ = host_class(module)

    def __repr__(self) -> str:
        fused = {
            name: (layer.kind + ", stacked" * layer.stacked, layer.backend or "none")
            for name, layer in self.accelerated.items()
        }
        refused = {name: (reason,) for name, reason in self.refused.items()}
        notes = {name: (note,) for name, note in self.notes.items()}
        count = len(self.accelerated)
        parts = [f"Fused {count} layer{'s' * (count != 1)}, refused {len(self.refused)}."]
        parts += _table(("Fused", "Count", "As", "Backend"), fused)
        parts += _table(("Refused", "Count", "Why"), refused)
        parts += _table(("Note on", "Count", ""), notes)
        return "\n\n".join(parts)


def _table(header: tuple[str, ...], entries: Mapping[str, tuple[str, ...]]) -> Iterable[str]:
    """Entries share a row if their cells are equal and their names differ only in numbers."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, cells in entries.items():
        groups.setdefault((re.sub(r"(?<![^._])\d+\b", "*", name), *cells), []).append(name)
    rows = [
        ((pattern if len(names) > 1 else names[0]) or "(the model)", str(len(names)), *cells)
        for (pattern, *cells), names in groups.items()
    ]
    if rows:
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        yield "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))


def report_of(model: nn.Module, survey: Survey) -> Report:
    report = Report()
    parameter = next(model.parameters(), torch.empty(0))
    choice = dispatch.explain(parameter.device, parameter.dtype)
    backend = None if choice.backend == "reference" else choice.backend
    # Visit parents first, because only a stage knows whether its layers are stacked.
    for name, module in model.named_modules():
        if (outcome := survey.outcomes.get(module)) is None:
            continue
        if outcome.patched:
            report._patched.append(module)
        if (reason := survey.bypassed.get(module)) and name not in report.accelerated:
            report.refused[name] = f"with the arguments that its parent passes, {reason}"
        elif outcome.patched:
            program = outcome.plans[0].program
            for path, kind in program.fused.items():
                # Attention has no CUDA kernel.
                own = "triton" if backend == "cuda" and "attention" in kind else backend
                report.accelerated.setdefault(
                    join(name, path), Fused(kind, own, path in program.stacked)
                )
        if name not in report.accelerated or outcome.patched:
            report.refused |= {join(name, path): why for path, why in outcome.refused.items()}
        if outcome.note:
            report.notes[name] = f"its layers are fused only one by one, because {outcome.note}"
        if any(plan.mixes_videos for plan in outcome.plans):
            report.notes[name] = MIXES_VIDEOS
    if report.accelerated and backend is None:
        report.notes[""] = f"the model runs its own code for now, and is no slower: {choice.reason}"
    return report
