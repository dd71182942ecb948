"""Every model on every split with every seed, from a data set to tables and a report."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from dass.data.dataset import DataSet
from dass.data.options import ReadOptions
from dass.devices import choose_device, usable_gpus
from dass.errors import DassError
from dass.files import locked, write_atomically, write_json
from dass.runs.config import TrainConfig
from dass.runs.folder import RunFolder, RunRecord
from dass.runs.processes import launched_together
from dass.study import tables
from dass.study.lanes import MAX_LANES
from dass.study.page import as_html
from dass.study.pool import Job, run_jobs
from dass.study.summary import Summary, summarise
from dass.training.planning import check_same_run, checked_model, plan_run, with_absolute_paths
from dass.training.run import as_resumed

_MARKER = "study.json"
_OUTPUTS = {
    "results.csv": tables.as_csv,
    "results.json": tables.as_json,
    "results.tex": tables.as_latex,
    "report.html": as_html,
}
# What all the rows of one table must share.
_PROTOCOL = ("data", "protocol", "choose_epoch", "validation_share")
MAX_RUNS = 10_000


class StudyMonitor:
    """Hears how a study goes. Override what you need."""

    def checked_file(self, done: int, total: int) -> None:
        pass

    def noted(self, message: str) -> None:
        pass

    def started(self, pending: Sequence[Job], finished: int, workers: int) -> None:
        pass

    def finished_epoch(self, job: Job, epoch: int) -> None:
        pass

    def finished_run(self, job: Job, error: str | None) -> None:
        pass


def run_study(
    models: Mapping[str, TrainConfig],
    out: Path | str,
    *,
    seeds: int = 3,
    splits: Sequence[int] | None = None,
    jobs: int | None = None,
    threads: int = 1,
    streams: int = 1,
    device: str | None = None,
    backend: str | None = None,
    graphs: bool = True,
    overwrite: bool = False,
    monitor: StudyMonitor | None = None,
) -> Summary:
    """`models` has a configuration for each row of the table. Seeds count up from its `seed`.

    Runs that `out` has already are kept or resumed. A model with a run that fails gets no row, and
    is in the summary's `failures`. Bad input changes nothing on disk.
    """
    out, monitor = Path(out), monitor or StudyMonitor()
    models = {name: with_absolute_paths(config) for name, config in models.items()}
    first = _check_request(models, out, seeds)
    if not 1 <= streams <= MAX_LANES:
        raise DassError(f"streams must lie in 1 to {MAX_LANES}, not {streams}")
    devices = _devices(device, jobs, threads)
    splits = sorted(set(splits)) if splits else None
    data = DataSet(first.data, ReadOptions.among(first), splits, on_progress=monitor.checked_file)
    splits = splits or list(data.folds)
    if len(models) * len(splits) * seeds > MAX_RUNS:
        raise DassError(f"{out}: a study has {MAX_RUNS:,} runs at most")

    with ExitStack() as stack:
        if out.exists():
            stack.enter_context(locked(out))
        records = _plan(models, data, splits, seeds, out, overwrite)
        pending = [
            job for job, record in records if overwrite or not _is_finished(job, record, data)
        ]
        if not out.exists():
            stack.enter_context(locked(out))
        for message in data.save():
            monitor.noted(message)
        for name in _OUTPUTS:
            (out / name).unlink(missing_ok=True)
        configs = {name: dataclasses.asdict(config) for name, config in models.items()}
        write_json(out / _MARKER, {"models": configs, "splits": splits, "seeds": seeds})
        for job, record in records if overwrite else ():
            with locked(job.folder):
                RunFolder(job.folder).start(record, keep_checkpoint=False)

        devices = devices[: len(pending)]
        monitor.started(
            pending, len(records) - len(pending), min(len(pending), streams * len(devices))
        )
        options = {"threads": threads, "streams": streams, "backend": backend, "graphs": graphs}
        failures = run_jobs(pending, devices, options, monitor.finished_epoch, monitor.finished_run)
        summary = summarise([job for job, _ in records], data, failures)
        for name, render in _OUTPUTS.items() if summary.models else ():
            write_atomically(out / name, render(summary))
    return summary


def _check_request(models: Mapping[str, TrainConfig], out: Path, seeds: int) -> TrainConfig:
    if launched_together():
        raise DassError("a study starts its own processes; run it without torchrun")
    if not models or seeds < 1:
        raise DassError("a study needs one or more models and seeds")
    if not (out / _MARKER).exists() and (out.is_file() or any(out.glob("[!.]*"))):
        raise DassError(f"{out}: exists and is not a study; choose a new or empty folder")
    first = next(iter(models.values()))
    shared = (*_PROTOCOL, "seed", *(field.name for field in dataclasses.fields(ReadOptions)))
    for name, config in models.items():
        is_twin = sum(other.casefold() == name.casefold() for other in models) > 1
        if is_twin or not re.fullmatch(r"\w[\w+=.-]{0,63}", name):
            raise DassError(
                f"{name!r} names a folder: use letters, digits and _ + = . - only, once"
            )
        if config.labelled:
            raise DassError(f"{name}: a study scores every class, so labelled is for dass train")
        for setting in (s for s in shared if getattr(config, s) != getattr(first, s)):
            raise DassError(f"{name}: its {setting} differs, and a table has one protocol")
    return first


def _devices(device: str | None, jobs: int | None, threads: int) -> list[str]:
    """One for each worker: by default a GPU each, or `threads` cores each."""
    chosen = choose_device(device)
    if chosen.type == "cpu":
        return ["cpu"] * (jobs or max(1, torch.get_num_threads() // threads))
    cards = [str(gpu) for gpu in usable_gpus()]
    cards = cards if device in (None, "cuda") else [str(chosen)]
    return [cards[worker % len(cards)] for worker in range(jobs or len(cards))]


def _plan(
    models: Mapping[str, TrainConfig],
    data: DataSet,
    splits: Sequence[int],
    seeds: int,
    out: Path,
    overwrite: bool,
) -> list[tuple[Job, RunRecord]]:
    planned = []
    for name, config in models.items():
        for split in splits:
            record, videos = plan_run(dataclasses.replace(config, split=split), data)
            with torch.random.fork_rng(devices=[]):
                checked_model(record, videos, torch.device("cpu"))
            for seed in range(config.seed, config.seed + seeds):
                folder = RunFolder(out / "runs" / name / f"split{split}" / f"seed{seed}")
                folder.check_available(reuse=True)
                pretraining = None if overwrite else as_resumed(config, folder).pretrain_epochs
                own = dataclasses.replace(record.config, seed=seed)
                if pretraining is not None:
                    own = dataclasses.replace(own, pretrain_epochs=pretraining)
                planned.append(
                    (Job(name, own, folder.path), dataclasses.replace(record, config=own))
                )
    return planned


def _is_finished(job: Job, record: RunRecord, data: DataSet) -> bool:
    """Raises if what is there is another run, which must not be mixed into the table."""
    folder = RunFolder(job.folder)
    if not folder.checkpoint.exists():
        return False
    try:
        check_same_run(folder, record)
        if (epochs := folder.epochs_trained()) > (job.config.epochs or 0):
            raise DassError(f"{folder.path}: has {epochs} epochs, more than are asked for")
    except DassError as error:
        raise DassError(f"{error}; choose another --out, or pass --overwrite") from error
    tested = (folder.read_results() or {}).get("test_videos")
    is_scored = tested == data.folds[job.config.split].test
    return (
        epochs == job.config.epochs
        and is_scored
        and all(folder.prediction(v).exists() for v in tested or ())
    )
