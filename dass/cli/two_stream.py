import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from dass.cli import common
from dass.cli.common import computing, results, say

app = typer.Typer(help="Classify clips with Two-Stream ConvNets.", no_args_is_help=True)

_Run = Annotated[Path, typer.Argument(metavar="RUN", help="What `dass two-stream train` wrote.")]
_Task = Annotated[int, typer.Option(help="Which of the run's data sets, counted from 1.")]
_PRESET = "By default the preset's."


@app.command()
def train(
    clips: Annotated[
        list[Path],
        typer.Argument(
            metavar="CLIPS",
            help="A folder with a folder of clips for each class. Several train together, each "
            "with its own heads.",
        ),
    ],
    out: common.RunOut,
    preset: Annotated[str, typer.Option(help="small, for a CPU, or published.")] = "small",
    stacking: Annotated[str, typer.Option(help="flow or trajectory.")] = "flow",
    length: Annotated[int, typer.Option(help="Flow fields in a stack.")] = 10,
    bidirectional: Annotated[bool, typer.Option(help="Half of them lead backward.")] = False,
    subtract_mean: Annotated[bool, typer.Option(help="Each field loses its mean.")] = True,
    svm: Annotated[bool, typer.Option(help="Hold a fifth of the clips out to fit it on.")] = True,
    group_by: Annotated[
        str | None,
        typer.Option(
            help="Holds whole subjects out for the SVM: a regular expression that finds one in a "
            "clip's name, or a .csv file of clips and subjects."
        ),
    ] = None,
    steps: Annotated[int | None, typer.Option(help=_PRESET)] = None,
    batch_size: Annotated[int | None, typer.Option(help=_PRESET)] = None,
    learning_rate: Annotated[float | None, typer.Option(help=_PRESET)] = None,
    seed: int = 0,
    resume: common.Resume = False,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Train the spatial and temporal networks, and the SVM that fuses them."""
    from dass.cli.task_progress import TerminalTaskMonitor
    from dass.video import two_stream

    changes = {"steps": steps, "batch_size": batch_size, "learning_rate": learning_rate}
    config = two_stream.Config.preset(
        preset,
        stacking=stacking,
        length=length,
        bidirectional=bidirectional,
        subtract_mean=subtract_mean,
        svm=svm,
        group_by=group_by,
        seed=seed,
        **{name: value for name, value in changes.items() if value is not None},
    )
    with computing(None, threads), TerminalTaskMonitor() as monitor:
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
    from dass.cli.task_progress import TerminalTaskMonitor
    from dass.video import two_stream

    with computing(None, threads), TerminalTaskMonitor() as monitor:
        evaluation = two_stream.load(run, device).evaluate(clips, task, monitor)
    if as_json:
        print(json.dumps(dataclasses.asdict(evaluation), indent=2))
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
    from dass.video import two_stream

    with computing(None, threads):
        _print_row(two_stream.load(run, device).predict(clip, task))


def _print_row(cells: dict[str, str]) -> None:
    table = Table(*cells, box=box.ROUNDED)
    table.add_row(*map(Text, cells.values()))
    results.print(table)
