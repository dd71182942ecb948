"""Works out a study's runs, for the rows that a command names and for the earlier ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import torch

from dass.data.dataset import DataSet
from dass.data.options import ReadOptions
from dass.devices import exclusive_generators
from dass.errors import DassError
from dass.progress import Monitor
from dass.runs.config import TrainConfig
from dass.runs.record import RunRecord, SegmentationFolder
from dass.runs.resume import as_resumed, check_resumable
from dass.study.pool import Job
from dass.study.stored import Stored, any_run, earlier_rows, run_folder
from dass.training.planning import checked_model, plan_run

# The settings that all the rows of one table must share.
SHARED = (
    *("data", "protocol", "choose_epoch", "validation_share", "seed"),
    *(own.name for own in fields(ReadOptions)),
)
MAX_RUNS = 10_000


@dataclass(frozen=True)
class Planned:
    job: Job
    record: RunRecord
    is_fresh: bool  # whether --overwrite replaces it
    is_trained: bool
    is_finished: bool


@dataclass(frozen=True)
class Plan:
    data: DataSet
    splits: list[int]
    seeds: list[int]
    runs: list[Planned] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def plan_study(
    models: Mapping[str, TrainConfig],
    out: Path,
    stored: Stored | None,
    splits: Sequence[int] | None,
    seeds: int,
    overwrite: bool,
    monitor: Monitor,
) -> Plan:
    """Gives every row, old or new, all the splits and seeds of the tables and of the request."""
    first, before = next(iter(models.values())), stored or Stored()
    earlier, unfinished = earlier_rows(out, before, models)
    grid = Stored() if overwrite and not earlier else before
    numbers = sorted({*splits, *grid.splits}) if splits else None
    additions = stored.additions if stored and not overwrite else None
    reading = first.reading()
    if first.poses is None and (earlier or not overwrite) and (begun := any_run(out)):
        # A study keeps its features, also if it began in a release that derived none from poses.
        reading = replace(reading, poses=begun.poses is not None)
    data = DataSet(
        first.data, reading, numbers, additions=additions, on_progress=monitor.checked_file
    )
    all_seeds = {*range(first.seed, first.seed + min(seeds, MAX_RUNS + 1)), *grid.seeds}
    plan = Plan(data, numbers or list(map(int, data.folds)), sorted(all_seeds))
    if (len(models) + len(earlier)) * len(plan.splits) * len(plan.seeds) > MAX_RUNS:
        raise DassError(f"{out}: a study has {MAX_RUNS:,} runs at most")

    rows = {name: _plan_row(name, config, plan, out, overwrite) for name, config in models.items()}
    shared = {setting: getattr(first, setting) for setting in SHARED}
    for name, config in earlier.items():
        try:
            rows[name] = _plan_row(name, replace(config, **shared), plan, out, False)
        except _OtherRun:
            if name in before.rows and not overwrite:
                raise
            plan.notes.append(
                f"{name} has no row, because its runs had other data or settings; name it with "
                "--overwrite to train it anew."
            )
    plan.notes.extend(
        f"{name} has no row, because not all its runs finished; name it to go on."
        for name in unfinished
    )
    for name in dict.fromkeys([*before.rows, *earlier, *models]):
        plan.runs.extend(rows.get(name, ()))
    return plan


class _OtherRun(DassError):
    """A folder holds a different run, which must not be mixed into the table."""


def _plan_row(name: str, config: TrainConfig, plan: Plan, out: Path, fresh: bool) -> list[Planned]:
    runs = []
    folders = (run_folder(out, name, split, seed) for split in plan.splits for seed in plan.seeds)
    begun = None if fresh else next(filter(None, (run.resumable_record() for run in folders)), None)
    if begun is not None and config.adapt is None:
        # A row keeps its recipe, also if it began in a release that chose nothing from the data.
        config = replace(config, adapt=begun.config.adapt)
    if begun is not None and config.max_frames is None and "max_frames" not in begun.choices:
        config = replace(config, max_frames=begun.config.max_frames)
    for split in plan.splits:
        record, videos = plan_run(replace(config, split=split), plan.data)
        with exclusive_generators():
            checked_model(record, videos, torch.device("cpu"))
        for seed in plan.seeds:
            folder = run_folder(out, name, split, seed)
            folder.check_request(resume=True, overwrite=False)
            own = replace(record.config, seed=seed)
            if (
                not fresh
                and (pretraining := as_resumed(config, folder.resumable_record()).pretrain_epochs)
                is not None
            ):
                own = replace(own, pretrain_epochs=pretraining)
            planned = replace(record, config=own)
            is_trained = not fresh and _is_trained(folder, planned)
            is_finished = is_trained and is_scored(folder, planned, plan.data)
            runs.append(
                Planned(Job(name, own, folder.path), planned, fresh, is_trained, is_finished)
            )
    return runs


def _is_trained(folder: SegmentationFolder, record: RunRecord) -> bool:
    if not folder.checkpoint.exists():
        return False
    try:
        check_resumable(folder, record)
    except DassError as error:
        raise _OtherRun(f"{error}; choose another --out, or pass --overwrite") from error
    return folder.epochs_trained() == record.config.epochs


def is_scored(folder: SegmentationFolder, record: RunRecord, data: DataSet) -> bool:
    """Whether the run's predictions are those of today's test videos and features."""
    tested = (folder.read_results() or {}).get("test_videos")
    return (
        tested == data.folds[record.config.split].test
        and folder.read_record().features == record.features
        and all(folder.prediction(video).exists() for video in tested or ())
    )
