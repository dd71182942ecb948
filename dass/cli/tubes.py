"""`dass tubes`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from dass import tubes
from dass.cli import common
from dass.cli.common import print_json, results, say, say_notes
from dass.cli.flags import flags_of, take, with_flags
from dass.cli.progress import working
from dass.data.options import FOLD_FLAGS
from dass.tubes.config import FRAMES_HELP, PRESETS, Config, Source

if TYPE_CHECKING:
    from dass.tubes import Evaluation

app = typer.Typer(help="Find who does what, where: action tubes (YOWO).", no_args_is_help=True)

_Run = Annotated[Path, typer.Argument(metavar="RUN", help="What `dass tubes train` wrote.")]
_Bank = Annotated[
    bool, typer.Option("--bank", help="Use the long-term feature bank, which looks ahead.")
]


@app.command()
@with_flags(flags_of(Source), flags_of(Config, presets=PRESETS.values()))
def train(
    flags: dict[str, Any],
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA", help="A folder with videos/ and boxes/, or UCF101-24's or JHMDB's."
        ),
    ],
    out: common.RunOut,
    preset: Annotated[str, typer.Option(help="light, for a CPU, or published.")] = "light",
    resume: common.Resume = False,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Train the detector and the labeller of its tracks, and score them on the test videos."""
    source, config = Source(str(data), **take(flags, Source)), Config.preset(preset, **flags)
    with working(None, threads) as monitor:
        evaluation = tubes.train(
            source, out, config, resume=resume, overwrite=overwrite, device=device, monitor=monitor
        )
    _print_scores(evaluation)


@app.command("eval")
@with_flags(flags_of(Source, FOLD_FLAGS))
def evaluate(
    flags: dict[str, Any],
    run: _Run,
    data: Annotated[Path | None, typer.Option(help="By default the run's data set.")] = None,
    split: Annotated[int | None, typer.Option(help="By default the run's split.")] = None,
    frames: Annotated[
        str | None,
        typer.Option(help=f"The frames to score: {FRAMES_HELP} By default as in training."),
    ] = None,
    bank: _Bank = False,
    as_json: common.AsJson = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Score a run: frame-mAP, and video-mAP both with DASS's labels and with linking alone."""
    with working(None, threads) as monitor:
        evaluation = tubes.evaluate_run(
            run,
            data=data and str(data),
            split=split,
            bank=bank,
            frames=frames,
            device=device,
            monitor=monitor,
            **flags,
        )
    if as_json:
        print_json(evaluation.as_json())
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
    least_score: Annotated[float, typer.Option(help="The lowest score of a tube to keep.")] = 0.25,
    bank: _Bank = False,
    link_only: Annotated[
        bool, typer.Option("--link-only", help="Give YOWO's tubes, which span the whole video.")
    ] = False,
    fps: Annotated[float | None, typer.Option(help="The rate of a folder of images.")] = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Find each person's actions in a video."""
    with working(None, threads) as monitor:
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
    say_notes(finder.notes)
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
