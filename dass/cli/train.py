import itertools
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dass.cli import common
from dass.cli.common import computing, parse_options, results, say
from dass.errors import DassError
from dass.report.scores import scores_table

if TYPE_CHECKING:
    from dass.training import TrainConfig

_DEMO_EPOCHS = 15
_PUBLISHED = "By default as published for the model."


def train(
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA", help="A folder with features/, groundTruth/, splits/ and mapping.txt."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The run folder to write.")],
    split: Annotated[int, typer.Option(help="Which train and test lists to use.")] = 1,
    model: Annotated[str, typer.Option(help=f"{common.MODEL_NAMES}.")] = "dass",
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A model option, such as n_layers=8. Repeatable."),
    ] = None,
    sparse: Annotated[
        bool | None,
        typer.Option(help="Sparse sampling: the first stage starts at dilation 4. On for dass."),
    ] = None,
    attention: Annotated[
        str | None,
        typer.Option(help="In the first stage: none, local (LTAM), global (GTAM) or both."),
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(help=f"Passes over the training videos. {_PUBLISHED}")
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides the weights, order and dropout.")] = 0,
    learning_rate: Annotated[
        float | None, typer.Option(help=f"Adam's first step size. {_PUBLISHED}")
    ] = None,
    weight_decay: Annotated[float | None, typer.Option(help=f"Adam's. {_PUBLISHED}")] = None,
    pretrain_epochs: Annotated[
        int | None,
        typer.Option(help="For bcn's barriers. By default as published, or fewer with --epochs."),
    ] = None,
    batch_size: Annotated[int, typer.Option(help="Videos per step.")] = 1,
    precision: Annotated[
        str, typer.Option(help="float32, or bfloat16 products with float32 weights, for GPUs.")
    ] = "float32",
    standardize: Annotated[
        bool,
        typer.Option("--standardize", help="Scale each channel by its training mean and spread."),
    ] = False,
    layout: common.Layout = None,
    fps: common.Fps = None,
    background: common.Background = None,
    protocol: Annotated[str, typer.Option(help=common.PROTOCOL_HELP)] = "mstcn",
    device: common.Device = None,
    graphs: Annotated[bool, typer.Option(help="On a GPU, replay steps as CUDA graphs.")] = True,
    backend: common.Backend = None,
    threads: common.Threads = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out from its last epoch.")
    ] = False,
    overwrite: common.Overwrite = False,
) -> None:
    """Train a model on one split, and score its last epoch on the test videos."""
    from dass.training import TrainConfig

    flags = {"sparse": sparse, "attention": attention}
    config = TrainConfig(
        data=str(data),
        split=split,
        model=model,
        options=parse_options(option) | {k: v for k, v in flags.items() if v is not None},
        epochs=epochs,
        seed=seed,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        pretrain_epochs=pretrain_epochs,
        batch_size=batch_size,
        precision=precision,
        standardize=standardize,
        layout=layout,
        fps=fps,
        background=background or None,
        protocol=protocol,
    )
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
    config = TrainConfig(str(out / "data"), epochs=_DEMO_EPOCHS, learning_rate=1e-3)
    # Videos this short gain little from more threads, and on a busy machine lose much.
    with computing(backend=None, threads=1):
        _train_and_report(config, out / "run", heading="Synthetic data: ")


def _train_and_report(config: "TrainConfig", out: Path, heading: str = "", **options: Any) -> None:
    from dass import training
    from dass.cli.progress import TerminalMonitor
    from dass.training.recipes import recipe_for

    monitor, start = TerminalMonitor(recipe_for(config).epochs), time.perf_counter()
    try:
        with monitor.bars:
            evaluation = training.train(config, out, monitor=monitor, **options)
    except KeyboardInterrupt:
        say("Stopped. Repeat the command with --resume to go on from the last finished epoch.")
        raise
    results.print(scores_table(evaluation.scores, heading + evaluation.title, evaluation.notes))
    say(f"Took {time.perf_counter() - start:.0f} s. The picture is {out / 'timeline.png'}")
