"""`dass two-stream`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from dass.cli.common import AsJson, Run, RunOut, computing, print_json, results, say
from dass.cli.flags import DEVICE, NEW_RUN, Flags, argument, flag, flags_of, take, with_flags
from dass.cli.progress import working
from dass.video import two_stream
from dass.video.two_stream.config import PRESETS, Config

app = typer.Typer(help="Classify clips with Two-Stream ConvNets.", no_args_is_help=True)

_TASK = {"task": flag(int, "Which of the run's data sets, counted from 1. By default 1.")}
_CLIPS_HELP = "A folder with a folder of clips for each class. Several data sets train together."


@app.command()
@with_flags(NEW_RUN, flags_of(Config, presets=PRESETS.values()))
def train(
    flags: Flags,
    clips: Annotated[list[Path], argument("CLIPS", _CLIPS_HELP)],
    out: RunOut,
    preset: Annotated[str, typer.Option(help="small, for a CPU, or published.")] = "small",
) -> None:
    """Train the spatial and temporal networks, and the SVM that fuses them."""
    config = Config.preset(preset, **take(flags, Config))
    with working(flags):
        two_stream.train(clips, out, config, **flags)
    say(f"Wrote {out}. Score it on other clips with dass two-stream eval.")


@app.command("eval")
@with_flags(_TASK, DEVICE)
def evaluate(
    flags: Flags,
    run: Run,
    clips: Annotated[Path, argument("CLIPS", "Test clips, in a folder for each class.")],
    as_json: AsJson = False,
) -> None:
    """Score each stream and both fusions, on 25 frames × 10 crops of each clip."""
    with working(flags):
        evaluation = two_stream.load(run, flags.pop("device", None)).evaluate(clips, **flags)
    if as_json:
        print_json(dataclasses.asdict(evaluation))
    else:
        results.print(f"Accuracy on {len(evaluation.clips)} clips")
        _print_row({way: f"{value:.1f}" for way, value in evaluation.accuracy.items()})


@app.command()
@with_flags(_TASK, DEVICE)
def predict(flags: Flags, run: Run, clip: Annotated[Path, argument("CLIP")]) -> None:
    """Print the class that each stream and each fusion gives a clip."""
    with computing(flags):
        _print_row(two_stream.load(run, flags.pop("device", None)).predict(clip, **flags))


def _print_row(cells: dict[str, str]) -> None:
    table = Table(*cells, box=box.ROUNDED)
    table.add_row(*map(Text, cells.values()))
    results.print(table)
