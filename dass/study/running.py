"""Every model on every split with every seed, from a data set to tables and a report."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from dass.data.dataset import DataSet
from dass.data.options import ReadOptions
from dass.devices import choose_device, exclusive_generators, usable_gpus
from dass.errors import DassError
from dass.files import locked, write_atomically, write_json
from dass.progress import Monitor
from dass.runs.config import TrainConfig
from dass.runs.processes import launched_together
from dass.runs.record import RunRecord, SegmentationFolder
from dass.runs.resume import as_resumed, check_resumable
from dass.study import tables
from dass.study.lanes import MAX_LANES
from dass.study.page import as_html
from dass.study.pool import Job, run_jobs
from dass.study.summary import Summary, summarise
from dass.training.planning import checked_model, plan_run

_MARKER = "study.json"
_OUTPUTS = {
    "results.csv": tables.as_csv,
    "results.json": tables.as_json,
    "results.tex": tables.as_latex,
    "report.html": as_html,
}
# The settings that all the rows of one table must share.
_PROTOCOL = ("data", "protocol", "choose_epoch", "validation_share")
MAX_RUNS = 10_000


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
    monitor: Monitor | None = None,
) -> Summary:
    """Trains every model on every split with several seeds, and writes tables and a report.

    Runs that `out` has already are kept or resumed. Bad input changes nothing on disk.

    Args:
        models: The settings of each row of the table, by the row's name.
        out: The study's folder.
        seeds: How many seeds to train, counted up from the settings' `seed`.
        splits: The numbers of the splits. By default all.
        jobs: The number of worker processes. By default one for each GPU, or for each core.
        threads: CPU threads of each run.
        streams: Runs at a time in each process, to fill a GPU.
        device: "cpu", "cuda" or "cuda:N". By default every GPU, or else the CPU.
        backend: A backend of `dass_kernels`. By default the fastest.
        graphs: Whether a GPU replays each step as a CUDA graph.
        overwrite: Whether to train every run anew.
        monitor: Is told of each epoch and run.

    Returns:
        A summary with the `models` whose runs all finished, and the `failures` of the others.
    """
    out, monitor = Path(out), monitor or Monitor()
    models = {name: config.absolute() for name, config in models.items()}
    first = _check_request(models, out, seeds)
    if not 1 <= streams <= MAX_LANES:
        raise DassError(f"streams must lie in 1 to {MAX_LANES}, not {streams}")
    devices = _devices(device, jobs, threads)
    splits = sorted(set(splits)) if splits else None
    data = DataSet(first.data, first.reading(), splits, on_progress=monitor.checked_file)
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
                SegmentationFolder(job.folder).start(record, keep_checkpoint=False)

        options = {"threads": threads, "streams": streams, "backend": backend, "graphs": graphs}
        failures = _train(pending, len(records), devices[: len(pending)], options, monitor)
        summary = summarise([job for job, _ in records], data, failures)
        for name, render in _OUTPUTS.items() if summary.models else ():
            write_atomically(out / name, render(summary))
    return summary


def _train(
    pending: list[Job], runs: int, devices: list[str], options: dict[str, Any], monitor: Monitor
) -> list[tuple[Job, str]]:
    finished, epochs = runs - len(pending), Counter[Path]()
    if pending:
        workers = min(len(pending), options["streams"] * len(devices))
        kept = f" {finished} are finished already." if finished else ""
        monitor.noted(f"Training {len(pending)} runs, {workers} at a time.{kept}")
    monitor.started("training", sum(job.config.epochs or 0 for job in pending))

    def on_epoch(job: Job, epoch: int) -> None:
        monitor.advanced(epoch - epochs[job.folder])
        epochs[job.folder] = epoch

    def on_finish(job: Job, error: str | None) -> None:
        nonlocal finished
        finished += 1
        on_epoch(job, job.config.epochs or 0)
        report = monitor.failed if error else monitor.noted
        report(f"[{finished}/{runs}] {job}: {error or 'done'}")

    return run_jobs(pending, devices, options, on_epoch, on_finish)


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
                f"the name {name!r} is used for a folder, so it must be unique, and have only "
                "letters, digits and _ + = . -"
            )
        if config.labelled:
            raise DassError(f"{name}: a study scores every class, so labelled is for dass train")
        for setting in (s for s in shared if getattr(config, s) != getattr(first, s)):
            raise DassError(f"{name}: its {setting} differs, but all rows must share that setting")
    return first


def _devices(device: str | None, jobs: int | None, threads: int) -> list[str]:
    """Each worker's device. By default there is a worker for each GPU, or each `threads` cores."""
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
            with exclusive_generators():
                checked_model(record, videos, torch.device("cpu"))
            for seed in range(config.seed, config.seed + seeds):
                folder = SegmentationFolder(out / "runs" / name / f"split{split}" / f"seed{seed}")
                folder.check_request(resume=True, overwrite=False)
                pretraining = None if overwrite else as_resumed(config, folder).pretrain_epochs
                own = dataclasses.replace(record.config, seed=seed)
                if pretraining is not None:
                    own = dataclasses.replace(own, pretrain_epochs=pretraining)
                planned.append(
                    (Job(name, own, folder.path), dataclasses.replace(record, config=own))
                )
    return planned


def _is_finished(job: Job, record: RunRecord, data: DataSet) -> bool:
    """Raises if the folder holds a different run, which must not be mixed into the table."""
    folder = SegmentationFolder(job.folder)
    if not folder.checkpoint.exists():
        return False
    try:
        check_resumable(folder, record)
    except DassError as error:
        raise DassError(f"{error}; choose another --out, or pass --overwrite") from error
    tested = (folder.read_results() or {}).get("test_videos")
    is_scored = tested == data.folds[job.config.split].test
    return (
        folder.epochs_trained() == job.config.epochs
        and is_scored
        and all(folder.prediction(v).exists() for v in tested or ())
    )
