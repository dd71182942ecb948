import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from dass.cli import common, settings
from dass.cli.common import computing, results, say

if TYPE_CHECKING:
    from dass.tubes import Evaluation

app = typer.Typer(help="Find who does what, where: action tubes (YOWO).", no_args_is_help=True)

_PRESET = "By default the preset's."
_Run = Annotated[Path, typer.Argument(metavar="RUN", help="What `dass tubes train` wrote.")]
_Bank = Annotated[
    bool, typer.Option("--bank", help="Use the long-term feature bank, which looks ahead.")
]
_FRAMES = "all, or annotated: only those with a true box, as YOWO's authors have it."
_Folds = Annotated[int | None, typer.Option(help="For a data set without splits. By default 5.")]
_GroupBy = Annotated[str | None, typer.Option(help=settings.GROUP_BY_HELP)]


@app.command()
def train(
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA", help="A folder with videos/ and boxes/, or UCF101-24's or JHMDB's."
        ),
    ],
    out: common.RunOut,
    preset: Annotated[str, typer.Option(help="light, for a CPU, or published.")] = "light",
    split: Annotated[int, typer.Option(help="Which videos are for testing.")] = 1,
    folds: _Folds = None,
    group_by: _GroupBy = None,
    frames: Annotated[str, typer.Option(help=f"To train on and to score: {_FRAMES}")] = "all",
    backbone: Annotated[
        str | None,
        typer.Option(help="For light: a ResNet-18 or 34 on the Hugging Face hub, or in a folder."),
    ] = None,
    size: Annotated[int | None, typer.Option(help=f"Frames' side in pixels. {_PRESET}")] = None,
    length: Annotated[int | None, typer.Option(help=f"Frames in a clip. {_PRESET}")] = None,
    steps: Annotated[int | None, typer.Option(help=_PRESET)] = None,
    batch_size: Annotated[int | None, typer.Option(help=_PRESET)] = None,
    learning_rate: Annotated[float | None, typer.Option(help=_PRESET)] = None,
    seed: int = 0,
    resume: common.Resume = False,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Train the detector and the labeller of its tracks, and score them on the test videos."""
    from dass import tubes
    from dass.cli.task_progress import TerminalTaskMonitor

    changes = {
        "backbone": backbone,
        "size": size,
        "length": length,
        "steps": steps,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
    }
    given = {name: value for name, value in changes.items() if value is not None}
    config = tubes.Config.preset(preset, frames=frames, seed=seed, **given)
    source = tubes.Source(str(data), split, folds, group_by)
    with computing(None, threads), TerminalTaskMonitor() as monitor:
        evaluation = tubes.train(
            source, out, config, resume=resume, overwrite=overwrite, device=device, monitor=monitor
        )
    _print_scores(evaluation)


@app.command("eval")
def evaluate(
    run: _Run,
    data: Annotated[Path | None, typer.Option(help="By default the run's data set.")] = None,
    split: Annotated[int | None, typer.Option(help="By default the run's.")] = None,
    folds: _Folds = None,
    group_by: _GroupBy = None,
    frames: Annotated[str | None, typer.Option(help=f"{_FRAMES} By default the run's.")] = None,
    bank: _Bank = False,
    as_json: common.AsJson = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Frame-mAP, and video-mAP with the DASS labelling and with linking alone."""
    from dass import tubes
    from dass.cli.task_progress import TerminalTaskMonitor

    with computing(None, threads), TerminalTaskMonitor() as monitor:
        evaluation = tubes.evaluate_run(
            run,
            data=data and str(data),
            split=split,
            folds=folds,
            group_by=group_by,
            bank=bank,
            frames=frames,
            device=device,
            monitor=monitor,
        )
    if as_json:
        print(json.dumps(evaluation.as_json(), indent=2))
    else:
        _print_scores(evaluation)


@app.command()
def predict(
    run: _Run,
    video: Annotated[Path, typer.Argument(metavar="VIDEO", help="A file, or a folder of images.")],
    out: Annotated[Path, typer.Option(help="The .json or .csv file of tubes to write.")],
    render: Annotated[
        Path | None, typer.Option(help="Also write this .mp4 file, with boxes and labels.")
    ] = None,
    least_score: Annotated[float, typer.Option(help="Tubes below it are left out.")] = 0.25,
    bank: _Bank = False,
    link_only: Annotated[
        bool, typer.Option("--link-only", help="YOWO's own tubes, which span the whole video.")
    ] = False,
    fps: Annotated[float | None, typer.Option(help="Of a folder of images.")] = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Find each person's actions in a video."""
    from dass import tubes
    from dass.cli.task_progress import TerminalTaskMonitor

    with computing(None, threads), TerminalTaskMonitor() as monitor:
        found = tubes.predict_file(
            finder := tubes.load(run, device),
            video,
            out,
            render=render,
            least_score=least_score,
            bank=bank,
            link_only=link_only,
            fps=fps,
            overwrite=overwrite,
            monitor=monitor,
        )
    for note in finder.notes:
        say(note, "yellow")
    say(f"Wrote {out}{f' and {render}' if render else ''}. Tubes: {len(found)}.")


def _print_scores(evaluation: "Evaluation") -> None:
    from dass.tubes.evaluation import LABELLED, LINKED

    table = Table("Video-mAP at IoU", *evaluation.video_map[LINKED], box=box.ROUNDED)
    for title, way in (("Tracks labelled by DASS", LABELLED), ("Linking alone", LINKED)):
        table.add_row(title, *(f"{value:.1f}" for value in evaluation.video_map[way].values()))
    heading = f"Frame-mAP at IoU 0.5, on {evaluation.frames} frames: {evaluation.frame_map:.1f}"
    bank = "With" if evaluation.bank else "Without"
    notes = [f"Videos: {len(evaluation.test_videos)}. {bank} the bank.", *evaluation.notes]
    results.print(Text(heading, "bold"), table, *(Text(note, "dim") for note in notes), sep="\n")
