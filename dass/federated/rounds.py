"""From sites on a Flower grid to a finished run folder."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from dass.federated.config import Config, Plan
from dass.federated.coordinator import Coordinator
from dass.federated.fleet import LinkGrid
from dass.federated.frames import stored_settings
from dass.federated.images.data import ImageScores
from dass.federated.images.run import ImageRecord
from dass.federated.messages import Greeting
from dass.federated.roster import Roster
from dass.federated.site_data import FeatureSchema
from dass.inference.evaluation import Evaluation
from dass.inference.inputs import as_normalization, pooled
from dass.models.registry import merge_options
from dass.progress import Monitor
from dass.runs.folder import BaseRecord, RunFolder, is_image_run
from dass.runs.loop import TaskRun
from dass.runs.record import SegmentationFolder

Scored = Evaluation | ImageScores
# The keywords of `simulate` that divide a data set, with their defaults.
PARTITION = {"sites": 4, "classes_per_site": None, "alone": None}


class Run(Protocol):
    """The server's side of videos or of images: a run folder, and any test data."""

    @property
    def folder(self) -> RunFolder[Any]: ...

    @property
    def classes(self) -> list[str]: ...

    @property
    def schema(self) -> FeatureSchema | None: ...

    def stored_schema(self) -> FeatureSchema:
        """The schema of the run that is in the folder."""

    def record(self, config: Config, schema: FeatureSchema) -> BaseRecord: ...

    def score(self, notes: list[str]) -> Scored | None:
        """Scores the stored checkpoint on the test data, if there is any."""


@dataclass(frozen=True)
class Sites:
    grid: LinkGrid
    count: int  # how many sites to wait for before the first round
    names: Mapping[int, str]  # the site name of each node that has a key
    round_seconds: float


def run_rounds(
    config: Config, run: Run, sites: Sites, monitor: Monitor, *, resume: bool, overwrite: bool
) -> Scored | None:
    """`config` must be resolved. The folder is untouched until the sites pass their checks."""
    # Sites may be threads of this process, and forking would reset their generators too.
    with TaskRun(run.folder, resume, overwrite, "cpu", monitor, forks_generators=False) as training:
        schema = run.schema
        if training.resumes:
            schema = schema or run.stored_schema()
            training.check(run.record(config, schema))
        roster = Roster(sites.grid, Greeting(config, run.classes), schema, sites.names, monitor)
        members = roster.gather(sites.count)
        assert roster.schema is not None
        plan = Plan(config, run.classes, roster.schema.channels, roster.schema.columns)
        stats = [member.stats for member in members if member.stats]
        normalization = as_normalization(pooled(stats)) if stats else {}
        coordinator = Coordinator(plan, normalization, roster, sites.round_seconds, monitor)
        training.start(run.record(config, roster.schema), coordinator)
        if coordinator.losses:
            monitor.noted(f"Resuming after round {len(coordinator.losses)}.")
        labelled = {member.name: member.labelled for member in members}
        for note in _notes(run.classes, labelled):
            monitor.noted(note)
        training.fit(coordinator, interval=0)
        labelled |= {member.name: member.labelled for member in roster.members.values()}
        roster.dismiss()
        scored = run.score(_notes(run.classes, labelled))
        details = {"sites": labelled, "rounds": coordinator.history}
        training.finish(coordinator, (scored.as_json() if scored else {}) | details)
    return scored


def _notes(classes: list[str], labelled: Mapping[str, list[str]]) -> list[str]:
    nowhere = [name for name in classes if not any(name in own for own in labelled.values())]
    if len(nowhere) < 2:
        return []
    return [f"No site labels {', '.join(nowhere)}, so the model cannot tell those apart."]


def as_resumed(
    config: Config, out: Path | str, resume: bool, given: dict[str, Any]
) -> tuple[Config, dict[str, Any]]:
    """Takes what the user left out from the run in `out`, if that is resumed.

    `given` has the other keywords of `simulate` or `serve`, with None for those that were left out.
    """
    given = {name: value for name, value in given.items() if value is not None}
    if not resume or not SegmentationFolder(out).checkpoint.exists():
        return config, given
    if is_image_run(Path(out)):
        images = RunFolder(out, ImageRecord).read_record()
        return config.inheriting(images.config), images.partition | given
    if (record := SegmentationFolder(out).read_record()).federation is None:
        return config, given
    stored = Config(**stored_settings(record))
    resumed = config.inheriting(stored)
    if resumed.model == stored.model:
        resumed = replace(resumed, options=merge_options(stored.options, config.options))
    others = {**record.config.reading().as_dict(), "split": record.config.split}
    others |= {k: v for k, v in record.federation.items() if k in PARTITION}
    return resumed, others | given
