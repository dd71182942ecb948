"""`dass two-stream`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from dass.cli import common
from dass.cli.common import computing, print_json, results, say
from dass.cli.flags import flags_of, with_flags
from dass.cli.progress import working
from dass.video import two_stream
from dass.video.two_stream.config import PRESETS, Config

app = typer.Typer(help="Classify clips with Two-Stream ConvNets.", no_args_is_help=True)

_Run = Annotated[Path, typer.Argument(metavar="RUN", help="What `dass two-stream train` wrote.")]
_Task = Annotated[int, typer.Option(help="Which of the run's data sets, counted from 1.")]


@app.command()
@with_flags(flags_of(Config, presets=PRESETS.values()))
def train(
    flags: dict[str, Any],
    clips: Annotated[
        list[Path],
        typer.Argument(
            metavar="CLIPS",
            help="A folder with a folder of clips for each class. Several train together, each "
            "with its own output layers.",
        ),
    ],
    out: common.RunOut,
    preset: Annotated[str, typer.Option(help="small, for a CPU, or published.")] = "small",
    resume: common.Resume = False,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Train the spatial and temporal networks, and the SVM that fuses them."""
    config = Config.preset(preset, **flags)
    with working(None, threads) as monitor:
        two_stream.train(
            clips, out, config, resume=resume, overwrite=overwrite, device=device, monitor=monitor
        )
    say(f"Wrote {out}. Score it on other clips with dass two-stream eval.")


@app.command("eval")
def evaluate(
    run: _Run,
    clips: Annotated[Path, typer.Argument(metavar="CLIPS", help="Test clips, a folder per class.")],
    task: _Task = 1,
    as_json: common.AsJson = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Score each stream and both fusions, on 25 frames × 10 crops of each clip."""
    with working(None, threads) as monitor:
        evaluation = two_stream.load(run, device).evaluate(clips, task, monitor)
    if as_json:
        print_json(dataclasses.asdict(evaluation))
    else:
        results.print(f"Accuracy on {len(evaluation.clips)} clips")
        _print_row({way: f"{value:.1f}" for way, value in evaluation.accuracy.items()})


@app.command()
def predict(
    run: _Run,
    clip: Annotated[Path, typer.Argument(metavar="CLIP")],
    task: _Task = 1,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Print the class that each stream and each fusion gives a clip."""
    with computing(None, threads):
        _print_row(two_stream.load(run, device).predict(clip, task))


def _print_row(cells: dict[str, str]) -> None:
    table = Table(*cells, box=box.ROUNDED)
    table.add_row(*map(Text, cells.values()))
    results.print(table)
