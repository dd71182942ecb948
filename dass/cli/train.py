import itertools
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dass.cli import common, settings
from dass.cli.common import computing, results, say
from dass.errors import DassError
from dass.report.scores import scores_table

if TYPE_CHECKING:
    from dass.training import TrainConfig

_DEMO_EPOCHS = 15


@settings.with_flags(settings.TRAINING, settings.FEATURES, settings.LABELS, settings.FOLDS)
def train(
    flags: dict[str, Any],
    out: common.RunOut,
    data: common.DataOrConfig = None,
    split: Annotated[
        int | None, typer.Option(help="Which train and test lists to use. By default 1.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help=f"{common.MODEL_NAMES}. By default dass.")
    ] = None,
    labelled: Annotated[
        list[str] | None,
        typer.Option(
            help="For partly labelled data (BackCE): a class that was annotated; repeat for more. "
            "Or a .csv file with each video and its annotated classes."
        ),
    ] = None,
    device: common.Device = None,
    graphs: common.Graphs = True,
    backend: common.Backend = None,
    threads: common.Threads = None,
    resume: common.Resume = False,
    overwrite: common.Overwrite = False,
) -> None:
    """Train a model on one split, and score it on the test videos."""
    from dass.training import TrainConfig

    stored, given = settings.from_file_and_flags(
        flags, data=data and str(data), split=split, model=model, labelled=labelled or None
    )
    if "variants" in stored:
        raise DassError(f"{flags['config']}: has variants, which are for dass study")
    config = TrainConfig(**settings.merged(stored, given))
    with computing(backend, threads):
        _train_and_report(
            config, out, resume=resume, overwrite=overwrite, device=device, graphs=graphs
        )


def demo(
    out: Annotated[
        Path | None, typer.Option(help="A new folder. By default runs/demo-1, runs/demo-2, ...")
    ] = None,
) -> None:
    """Train on a small synthetic data set, to see everything work."""
    from dass.data import write_synthetic_data
    from dass.training import TrainConfig

    if out is None:
        out = next(p for n in itertools.count(1) if not (p := Path("runs", f"demo-{n}")).exists())
    if out.is_file() or any(out.glob("*")):
        raise DassError(f"{out}: already exists; choose a new or empty folder")
    write_synthetic_data(out / "data")
    say(f"Made a synthetic data set in {out / 'data'}. Its scores say nothing about real video.")
    config = TrainConfig(str(out / "data"), epochs=_DEMO_EPOCHS)
    # Videos this short gain little from more threads, and on a busy machine lose much.
    with computing(backend=None, threads=1):
        _train_and_report(config, out / "run", heading="Synthetic data: ")


def _train_and_report(config: "TrainConfig", out: Path, heading: str = "", **options: Any) -> None:
    from dass import training
    from dass.cli.progress import TerminalMonitor
    from dass.runs.processes import is_follower
    from dass.training.recipes import recipe_for

    monitor, start = TerminalMonitor(recipe_for(config).epochs), time.perf_counter()
    if is_follower():
        training.train(config, out, **options)
        return
    try:
        with monitor.bars:
            evaluation = training.train(config, out, monitor=monitor, **options)
    except KeyboardInterrupt:
        say("Stopped. Repeat the command with --resume to go on from the last finished epoch.")
        raise
    results.print(scores_table(evaluation.scores, heading + evaluation.title, evaluation.notes))
    say(f"Took {time.perf_counter() - start:.0f} s. The picture is {out / 'timeline.png'}")
