"""From sites on a Flower grid to a finished run folder."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from flwr.serverapp import Grid

from dass.federated.config import Config, Plan
from dass.federated.coordinator import Coordinator
from dass.federated.images.scores import ImageScores
from dass.federated.messages import Greeting
from dass.federated.roster import Roster
from dass.federated.schema import FeatureSchema
from dass.files import write_json
from dass.inference.evaluation import Evaluation
from dass.progress import Monitor
from dass.runs.folder import Checkpoint, RunFiles
from dass.runs.loop import run_epochs
from dass.training.batches import as_normalization, pooled

Scored = Evaluation | ImageScores


class Run(Protocol):
    """The server's side of videos or of images: a run folder, and any test data."""

    @property
    def folder(self) -> RunFiles: ...

    @property
    def classes(self) -> list[str]: ...

    @property
    def schema(self) -> FeatureSchema | None: ...

    def resumed_schema(self, config: Config) -> FeatureSchema:
        """Of the stored run. Refuses one that began otherwise."""

    def training(
        self, config: Config, schema: FeatureSchema, *, resume: bool, overwrite: bool
    ) -> AbstractContextManager[Checkpoint | None]:
        """Holds the folder, and gives the checkpoint to go on from."""

    def score(self, notes: list[str]) -> Scored | None:
        """The stored checkpoint on the test data, if there is any."""


@dataclass(frozen=True)
class Sites:
    grid: Grid
    count: int  # to wait for before the first round
    names: Mapping[int, str]  # of the nodes that have keys
    round_seconds: float


def run_rounds(
    config: Config, run: Run, sites: Sites, monitor: Monitor, *, resume: bool, overwrite: bool
) -> Scored | None:
    """`config` is resolved. The folder stays as it is until the sites have passed their checks."""
    schema = run.resumed_schema(config) if resume and run.folder.checkpoint.exists() else run.schema
    roster = Roster(sites.grid, Greeting(config, run.classes), schema, sites.names, monitor)
    members = roster.gather(sites.count)
    assert roster.schema is not None
    plan = Plan(config, run.classes, roster.schema.channels, roster.schema.columns)
    stats = [member.stats for member in members if member.stats]
    normalization = as_normalization(pooled(stats)) if stats else {}
    coordinator = Coordinator(plan, normalization, roster, sites.round_seconds, monitor)
    labelled = {member.name: member.labelled for member in members}
    with run.training(config, roster.schema, resume=resume, overwrite=overwrite) as checkpoint:
        if checkpoint:
            coordinator.restore(checkpoint, run.folder)
            monitor.noted(f"Resuming after round {len(checkpoint.losses)}.")
        for note in _notes(run.classes, labelled):
            monitor.noted(note)
        monitor.started("rounds", config.rounds - len(coordinator.losses))
        run_epochs(coordinator, config.rounds, run.folder, lambda: monitor.advanced(1), interval=0)
        labelled |= {member.name: member.labelled for member in roster.members.values()}
        roster.dismiss()
        scored = run.score(_notes(run.classes, labelled))
        details: dict[str, Any] = {
            "losses": coordinator.losses,
            "sites": labelled,
            "rounds": coordinator.history,
        }
        write_json(run.folder.results, (scored.as_json() if scored else {}) | details)
    return scored


def _notes(classes: list[str], labelled: Mapping[str, list[str]]) -> list[str]:
    nowhere = [name for name in classes if not any(name in own for own in labelled.values())]
    if len(nowhere) < 2:
        return []
    return [f"No site labels {', '.join(nowhere)}, so the model cannot tell those apart."]
