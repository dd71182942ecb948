"""`dass train`, `dass study` and `dass demo`."""

import functools
import itertools
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from dass.cli import common
from dass.cli.common import computing, results, say
from dass.cli.flags import (
    BACKEND,
    DEVICE,
    NEW_RUN,
    Flags,
    argument,
    flag,
    flags_of,
    split_flag,
    take,
    with_flags,
)
from dass.cli.progress import TerminalTrainingMonitor, working
from dass.data.simulated_lab import write_simulated_lab
from dass.data.synthetic import write_synthetic_data
from dass.errors import DassError
from dass.models.registry import MODELS, merge_options
from dass.report.tables import scores_table
from dass.runs.config import TrainConfig, read_settings
from dass.settings import MODEL_FLAGS, TRAINING_FLAGS

_DEMO_EPOCHS = 15
# Short forms of --option.
_MODEL_OPTIONS = {
    "sparse": flag(bool, "Start the first stage at dilation 4. On for dass.", MODEL_FLAGS),
    "attention": flag(
        str, "The first stage's attention: none, local (LTAM), global (GTAM) or both.", MODEL_FLAGS
    ),
    "causal": flag(
        bool, "Use no later frames and no attention, so that the model can stream.", MODEL_FLAGS
    ),
}
_SHARED = {
    "config": flag(Path, "A .toml or .json file of settings. Flags override it.", TRAINING_FLAGS),
    "graphs": flag(bool, "On a GPU, replay steps as CUDA graphs. By default on."),
    **BACKEND | _MODEL_OPTIONS,
}
_SPLIT = {"split": split_flag("Which split to use, or all to train on every video. By default 1.")}
_Data = Annotated[Path | None, argument("DATA", common.DATA_HELP)]


def _take_settings(flags: Flags, data: Path | None) -> tuple[Flags, Flags]:
    """Removes the settings from `flags`. Returns the --config file's, and the command line's."""
    stored = read_settings(flags.pop("config")) if "config" in flags else {}
    given = take(flags, TrainConfig)
    given["options"] = given.get("options", {}) | take(flags, _MODEL_OPTIONS)
    if data:
        given["data"] = data
    elif "data" not in stored:
        raise DassError("name the DATA folder, as an argument or in the --config file")
    return stored, given


def _layered(*layers: dict[str, Any]) -> TrainConfig:
    """Later layers override earlier ones. The model's options do so one by one."""
    options = functools.reduce(merge_options, (layer.get("options", {}) for layer in layers))
    return TrainConfig(
        **{k: v for layer in layers for k, v in layer.items()} | {"options": options}
    )


@with_flags(NEW_RUN, flags_of(TrainConfig), _SPLIT, _SHARED)
def train(flags: Flags, out: common.RunOut, data: _Data = None) -> None:
    """Train a model on one split, and score it on the test videos."""
    file, (stored, given) = flags.get("config"), _take_settings(flags, data)
    if "variants" in stored:
        raise DassError(f"{file}: has variants, which are for dass study")
    config = _layered(stored, given)
    with computing(flags):
        _train_and_report(config, out, "", **flags)


def demo(
    out: Annotated[
        Path | None, typer.Option(help="A new folder. By default runs/demo-1, runs/demo-2, ...")
    ] = None,
    lab: Annotated[
        bool, typer.Option("--lab", help="Only make a behaviour lab's files, for the tutorial.")
    ] = False,
) -> None:
    """Train on a small synthetic data set, to see everything work."""
    if out is None:
        out = next(p for n in itertools.count(1) if not (p := Path("runs", f"demo-{n}")).exists())
    if out.is_file() or any(out.glob("*")):
        raise DassError(f"{out}: already exists; choose a new or empty folder")
    if lab:
        write_simulated_lab(out)
        say(f"Made poses and BORIS files of simulated mice in {out}.")
        return
    write_synthetic_data(out / "data")
    say(f"Made a synthetic data set in {out / 'data'}. Its scores say nothing about real video.")
    config = TrainConfig(str(out / "data"), epochs=_DEMO_EPOCHS)
    # Videos this short gain little from more threads, and on a busy machine lose much.
    with computing({"threads": 1}):
        _train_and_report(config, out / "run", "Synthetic data: ")


def _train_and_report(config: TrainConfig, out: Path, heading: str, **options: Any) -> None:
    from dass import training
    from dass.cli.progress import TerminalMonitor
    from dass.runs.processes import is_main_process

    monitor, start = TerminalTrainingMonitor(TerminalMonitor()), time.perf_counter()
    if not is_main_process():
        training.train(config, out, **options)
        return
    try:
        with monitor.bars:
            evaluation = training.train(config, out, monitor=monitor, **options)
    except KeyboardInterrupt:
        say("Stopped. Repeat the command with --resume to go on from the last finished epoch.")
        raise
    took = f"Took {time.perf_counter() - start:.0f} s."
    if evaluation is None:
        say(f"{took} Wrote {out}. It learned from every video, so it has no scores.")
        return
    results.print(scores_table(evaluation.comparison, heading + evaluation.title, evaluation.notes))
    say(f"{took} The picture is {out / 'timeline.png'}")


@with_flags(
    flags_of(TrainConfig, without=("split", "model", "labelled", "init")),
    _SHARED,
    models=flag(str, f"Comma-separated: {', '.join(MODELS)}, or the file's variants."),
    splits=flag(str, "Comma-separated numbers. By default all."),
    seeds=flag(int, "How many seeds, counted up from --seed. By default 3.", min=1),
    jobs=flag(int, "Worker processes. By default one for each GPU or core.", min=1),
    threads=flag(int, "CPU threads of each run. By default 1.", min=1),
    streams=flag(int, "Runs at a time in each process, to fill a GPU. By default 1.", min=1),
    device=DEVICE["device"],
    overwrite=flag(bool, "Train every run of these models anew.", name="--overwrite"),
)
def study(
    flags: Flags,
    out: Annotated[Path, typer.Option(help="The study's folder. Runs that it has are resumed.")],
    data: _Data = None,
) -> None:
    """Train every model on every split with several seeds, and write tables and a report."""
    from dass.study import run_study
    from dass.study.tables import for_terminal

    stored, given = _take_settings(flags, data)
    variants = stored.pop("variants", {})
    names = _listed(flags.pop("models", "")) or list(variants) or [stored.get("model", "dass")]
    configs = {name: _layered(stored, variants.get(name, {"model": name}), given) for name in names}
    if (splits := flags.get("splits")) is not None:
        if not all(part.isdecimal() for part in _listed(splits) or [""]):
            raise DassError(f"--splits takes comma-separated numbers, not {splits!r}")
        flags["splits"] = [int(part) for part in _listed(splits)]

    start = time.perf_counter()
    try:
        # The workers get the threads and the backend, which is only checked here.
        with working({"backend": flags.get("backend")}) as monitor:
            summary = run_study(configs, out, monitor=monitor, **flags)
    except KeyboardInterrupt:
        say("Stopped. Repeat the command, without any --overwrite, to go on.")
        raise
    if summary.models:
        results.print(for_terminal(summary))
    if summary.is_written:
        say(f"Took {time.perf_counter() - start:.0f} s. The tables and report.html are in {out}")
    if summary.failures:
        raise DassError(
            f"{len(summary.failures)} of the runs failed; the first was {summary.failures[0]}"
        )


def _listed(text: str) -> list[str]:
    return text.replace(",", " ").split()
