"""Every model on every split with every seed, from a data set to tables and a report."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dass.devices import choose_device, usable_gpus
from dass.errors import DassError, some
from dass.files import locked, write_atomically
from dass.progress import Monitor
from dass.runs.config import TrainConfig
from dass.runs.processes import launched_together
from dass.runs.record import SegmentationFolder
from dass.study import tables
from dass.study.lanes import MAX_LANES
from dass.study.page import as_html
from dass.study.planning import SHARED, Plan, is_scored, plan_study
from dass.study.pool import Job, run_jobs
from dass.study.stored import Stored, read_study
from dass.study.summary import Summary, summarise

_OUTPUTS = {
    "results.csv": tables.as_csv,
    "results.json": tables.as_json,
    "results.tex": tables.as_latex,
    "report.html": as_html,
}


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

    Runs that `out` has already are kept or resumed, and its tables keep their rows, splits and
    seeds. Bad input changes nothing on disk.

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
        overwrite: Whether to train every run of `models` anew.
        monitor: Is told of each epoch and run.

    Returns:
        A summary with the `models` whose runs all finished, and the `failures` of the others.
    """
    out, monitor = Path(out), monitor or Monitor()
    models = {name: config.absolute() for name, config in models.items()}
    _check_request(models, seeds)
    read_study(out)
    if not 1 <= streams <= MAX_LANES:
        raise DassError(f"streams must lie in 1 to {MAX_LANES}, not {streams}")
    devices = _devices(device, jobs, threads)

    with ExitStack() as stack:
        if existed := out.exists():
            stack.enter_context(locked(out))
        stored = read_study(out)
        plan = plan_study(models, out, stored, splits, seeds, overwrite, monitor)
        if not existed:
            stack.enter_context(locked(out))
        warnings = [note for note in plan.data.coverage if note.startswith("Warning")]
        for message in (*plan.data.save(), *warnings):
            monitor.noted(message)
        stored = replace(stored or Stored(), additions=plan.data.division.additions)
        if overwrite:
            # A command that goes on after an interruption must not ask for what was replaced.
            kept = [name for name in stored.rows if any(run.job.name == name for run in plan.runs)]
            stored = replace(stored, rows=kept, splits=plan.splits, seeds=plan.seeds)
        stored.write(out)
        for run in (run for run in plan.runs if run.is_fresh):
            with locked(run.job.folder):
                SegmentationFolder(run.job.folder).start(run.record, keep_checkpoint=False)

        options = {"threads": threads, "streams": streams, "backend": backend, "graphs": graphs}
        failures = _train(plan, devices, options | {"additions": stored.additions}, monitor)
        failed = [job for job, _ in failures]
        failures += [
            (run.job, "its data changed while the study ran; repeat the command")
            for run in plan.runs
            if run.job not in failed
            and not is_scored(SegmentationFolder(run.job.folder), run.record, plan.data)
        ]
        summary = summarise([run.job for run in plan.runs], plan.data, failures)
        summary.notes.extend(plan.notes)
        if lost := sorted({job.name for job, _ in failures} & set(stored.rows)):
            monitor.failed(
                f"{out}: its tables are still those of the earlier command, since new ones would "
                f"lack {some(lost)}"
            )
        elif summary.models:
            for name, text in {name: render(summary) for name, render in _OUTPUTS.items()}.items():
                write_atomically(out / name, text)
            rows = [model.name for model in summary.models]
            replace(stored, rows=rows, splits=plan.splits, seeds=plan.seeds).write(out)
            summary = replace(summary, is_written=True)
    return summary


def _train(
    plan: Plan, devices: list[str], options: dict[str, Any], monitor: Monitor
) -> list[tuple[Job, str]]:
    pending, runs = [run.job for run in plan.runs if not run.is_finished], len(plan.runs)
    devices = devices[: len(pending)]
    finished, epochs = runs - len(pending), Counter[Path]()
    if rescored := sum(run.is_trained and not run.is_finished for run in plan.runs):
        monitor.noted(f"Scoring {rescored} trained runs on the test videos as they are now.")
    if untrained := len(pending) - rescored:
        workers = min(untrained, options["streams"] * len(devices))
        kept = f" {finished} are finished already." if finished else ""
        monitor.noted(f"Training {untrained} runs, {workers} at a time.{kept}")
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


def _check_request(models: Mapping[str, TrainConfig], seeds: int) -> None:
    if launched_together():
        raise DassError("a study starts its own processes; run it without torchrun")
    if not models or seeds < 1:
        raise DassError("a study needs one or more models and seeds")
    first = next(iter(models.values()))
    for name, config in models.items():
        is_twin = sum(other.casefold() == name.casefold() for other in models) > 1
        if is_twin or not re.fullmatch(r"\w[\w+=.-]{0,63}", name):
            raise DassError(
                f"the name {name!r} is used for a folder, so it must be unique, and have only "
                "letters, digits and _ + = . -"
            )
        if config.labelled:
            raise DassError(f"{name}: a study scores every class, so labelled is for dass train")
        if config.init:
            raise DassError(
                f"{name}: a run has seen other splits' videos, so init is for dass train"
            )
        for setting in (s for s in SHARED if getattr(config, s) != getattr(first, s)):
            raise DassError(f"{name}: its {setting} differs, but all rows must share that setting")


def _devices(device: str | None, jobs: int | None, threads: int) -> list[str]:
    """Each worker's device. By default there is a worker for each GPU, or each `threads` cores."""
    chosen = choose_device(device)
    if chosen.type == "cpu":
        return ["cpu"] * (jobs or max(1, torch.get_num_threads() // threads))
    cards = [str(gpu) for gpu in usable_gpus()]
    cards = cards if device in (None, "cuda") else [str(chosen)]
    return [cards[worker % len(cards)] for worker in range(jobs or len(cards))]
