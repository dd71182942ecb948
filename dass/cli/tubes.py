"""`dass tubes`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from dass import tubes
from dass.cli.common import AsJson, Run, RunOut, print_json, results, say, say_notes
from dass.cli.flags import (
    DEVICE,
    NEW_RUN,
    OVERWRITE,
    RUNS_OWN_DATA,
    Flags,
    argument,
    flag,
    flags_of,
    take,
    with_flags,
)
from dass.cli.progress import working
from dass.data.options import FOLD_FLAGS
from dass.tubes.config import FRAMES_HELP, PRESETS, Config, Source

if TYPE_CHECKING:
    from dass.tubes import Evaluation

app = typer.Typer(help="Find who does what, where: action tubes (YOWO).", no_args_is_help=True)

_DATA_HELP = "A folder with videos/ and boxes/, or the folder of UCF101-24 or JHMDB."
_BANK = {"bank": flag(bool, "Use the long-term feature bank, which looks ahead.", name="--bank")}


@app.command()
@with_flags(NEW_RUN, flags_of(Source), flags_of(Config, presets=PRESETS.values()))
def train(
    flags: Flags,
    data: Annotated[Path, argument("DATA", _DATA_HELP)],
    out: RunOut,
    preset: Annotated[str, typer.Option(help="light, for a CPU, or published.")] = "light",
) -> None:
    """Train the detector and the labeller of its tracks, and score them on the test videos."""
    source = Source(str(data), **take(flags, Source))
    config = Config.preset(preset, **take(flags, Config))
    with working(flags):
        evaluation = tubes.train(source, out, config, **flags)
    _print_scores(evaluation)


@app.command("eval")
@with_flags(
    RUNS_OWN_DATA | _BANK | DEVICE | flags_of(Source, FOLD_FLAGS),
    frames=flag(str, f"The frames to score: {FRAMES_HELP} By default as in training."),
)
def evaluate(flags: Flags, run: Run, as_json: AsJson = False) -> None:
    """Score a run: frame-mAP, and video-mAP both with DASS's labels and with linking alone."""
    with working(flags):
        evaluation = tubes.evaluate_run(run, **flags)
    if as_json:
        print_json(evaluation.as_json())
    else:
        _print_scores(evaluation)


@app.command()
@with_flags(
    _BANK | OVERWRITE | DEVICE,
    render=flag(Path, "Also write this .mp4 file, with boxes and labels."),
    least_score=flag(float, "The lowest score of a tube to keep. By default 0.25."),
    link_only=flag(bool, "Give YOWO's tubes, which span the whole video.", name="--link-only"),
    fps=flag(float, "The frame rate of a folder of images, or of a video that states none."),
)
def predict(
    flags: Flags,
    run: Run,
    video: Annotated[Path, argument("VIDEO", "A file, or a folder of images.")],
    out: Annotated[Path, typer.Option(help="The .json or .csv file of tubes to write.")],
) -> None:
    """Find each person's actions in a video."""
    with working(flags):
        finder = tubes.load(run, flags.pop("device", None))
        found = tubes.predict_file(finder, video, out, **flags)
    say_notes(finder.notes)
    render = f" and {flags['render']}" if "render" in flags else ""
    say(f"Wrote {out}{render}. Tubes: {len(found)}.")


def _print_scores(evaluation: "Evaluation") -> None:
    from dass.tubes.evaluation import LABELLED, LINKED

    table = Table("Video-mAP at IoU", *evaluation.video_map[LINKED], box=box.ROUNDED)
    for title, way in (("Tracks labelled by DASS", LABELLED), ("Linking alone", LINKED)):
        table.add_row(title, *(f"{value:.1f}" for value in evaluation.video_map[way].values()))
    heading = f"Frame-mAP at IoU 0.5, on {evaluation.frames} frames: {evaluation.frame_map:.1f}"
    bank = "With" if evaluation.bank else "Without"
    protocol = f"Videos: {len(evaluation.test_videos)}. Folds: {evaluation.folds}. {bank} the bank."
    notes = [protocol, *evaluation.notes]
    results.print(Text(heading, "bold"), table, *(Text(note, "dim") for note in notes), sep="\n")
