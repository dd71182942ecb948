"""`dass moments`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from dass import moments, video
from dass.cli.common import AsJson, Run, RunOut, computing, print_json, results, say, say_notes
from dass.cli.flags import (
    BACKEND,
    DEVICE,
    FEATURES,
    LABELS,
    MOVED_WEIGHTS,
    NEW_RUN,
    OVERWRITE,
    PLAIN_READING,
    RUNS_OWN_DATA,
    Flags,
    argument,
    flag,
    flags_of,
    take,
    with_flags,
)
from dass.cli.progress import working
from dass.data import features, video_files
from dass.data.options import ReadOptions
from dass.moments.config import PRESETS, Config, Source
from dass.report.figures import check_picture

if TYPE_CHECKING:
    from dass.moments import Evaluation, Finder, Moment

app = typer.Typer(help="Find a moment by a sentence, and detect actions.", no_args_is_help=True)

_Input = Annotated[Path, argument("INPUT", "A file of features, or a video.")]
_DATA_HELP = "A folder with features/, and groundTruth/ if there are no sentences."
_PRESET_HELP = "small, for a CPU. Or charades, activitynet or tacos; for s-2d-tan, published."
_SEARCH = {
    "duration": flag(float, "The video's length in seconds, for times."),
    "map": flag(Path, "Draw the score map in this .png file."),
    **MOVED_WEIGHTS | OVERWRITE | DEVICE | FEATURES,
}


@app.command()
@with_flags(
    NEW_RUN | BACKEND | flags_of(Source) | PLAIN_READING,
    flags_of(Config, presets=[own for model in PRESETS.values() for own in model.values()]),
    options=flag(dict[str, Any], "Any other setting, as clips=128. Repeatable.", name="--option"),
)
def train(
    flags: Flags,
    data: Annotated[Path, argument("DATA", _DATA_HELP)],
    out: RunOut,
    preset: Annotated[str, typer.Option(help=_PRESET_HELP)] = "small",
) -> None:
    """Train on sentences or labels, and score the test videos against a no-video baseline."""
    reading = ReadOptions(**take(flags, ReadOptions))
    source = Source(str(data), **take(flags, Source), reading=reading)
    config = Config.preset(preset, **take(flags, Config) | flags.pop("options", {}))
    with working(flags):
        evaluation = moments.train(source, out, config, **flags)
    _print_scores(evaluation)


@app.command("eval")
@with_flags(
    RUNS_OWN_DATA | DEVICE | BACKEND | FEATURES | LABELS,
    sentences=flag(Path, "Another file of test sentences."),
    durations=flags_of(Source)["durations"],
)
def evaluate(flags: Flags, run: Run, as_json: AsJson = False) -> None:
    """Score a run on videos that it was not trained on."""
    with working(flags):
        evaluation = moments.evaluate_run(run, **flags)
    if as_json:
        print_json(evaluation.as_json())
    else:
        _print_scores(evaluation)


@app.command()
@with_flags(_SEARCH)
def find(
    flags: Flags,
    run: Run,
    source: _Input,
    sentence: str,
    top: Annotated[int, typer.Option(min=1, help="How many spans to print.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Print the spans that a sentence fits best."""
    with computing(flags):
        finder, options = _load(run, flags)
        found = finder.find(_open(finder, source, flags), sentence, top, **options)
    _print_moments(found, finder, as_json)


@app.command()
@with_flags(_SEARCH)
def detect(
    flags: Flags,
    run: Run,
    source: _Input,
    action: Annotated[str | None, typer.Option(help="Only this class.")] = None,
    min_score: Annotated[float, typer.Option(min=0, max=1, help="The lowest score shown.")] = 0.1,
    top: Annotated[int | None, typer.Option(min=1, help="The most spans to print.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print each occurrence of every action, or of one."""
    with computing(flags):
        finder, options = _load(run, flags)
        name, opened = finder.class_named(action), _open(finder, source, flags)
        found = finder.detect(opened, name, min_score=min_score, top=top, **options)
    if not found:
        say(f"No span scores {min_score:g} or more; a lower --min-score lists more.")
    _print_moments(found, finder, as_json)


def _load(run: Path, flags: Flags) -> tuple["Finder", Flags]:
    """The run, and the keywords that give its results times and a picture."""
    check_picture(flags.get("map"), flags.get("overwrite", False))
    times = {name: flags.get(name) for name in ("fps", "duration")}
    return moments.load(run, flags.get("device")), times | {"picture": flags.get("map")}


def _open(finder: "Finder", source: Path, flags: Flags) -> features.Features:
    if not video_files.names_videos(source, features.SUFFIXES):
        return finder.open(source, **take(flags, FEATURES))
    with working(options := take(flags, MOVED_WEIGHTS)):
        device = finder.network.video.spans.device
        reader = video.VideoReader(finder.record.extraction, device, **options)
        return reader.features(source, fps=flags.get("fps"))


def _print_moments(found: "list[Moment]", finder: "Finder", as_json: bool) -> None:
    say_notes(finder.notes)
    if as_json:
        print_json([moment._asdict() for moment in found])
    elif found:
        has_times = found[0].start_seconds is not None
        table = Table("", "Label", "Frames", *["Seconds"] * has_times, "Score", box=box.ROUNDED)
        for rank, m in enumerate(found, start=1):
            seconds = [f"{m.start_seconds:.2f} to {m.end_seconds:.2f}"] if has_times else []
            frames = f"{m.start_frame} to {m.end_frame}"
            table.add_row(str(rank), Text(m.label), frames, *seconds, f"{m.score:.2f}")
        results.print(table)
        if not has_times:
            say("For times in seconds, pass --fps or --duration.")


def _print_scores(evaluation: "Evaluation") -> None:
    columns = {evaluation.model: evaluation.scores, "Without the video": evaluation.baseline}
    shown = {name: scores for name, scores in columns.items() if scores}
    table = Table("", *shown, box=box.ROUNDED)
    for key in evaluation.scores:
        table.add_row(key, *(f"{scores[key]:.1f}" for scores in shown.values()))
    table.add_section()
    for key, share in evaluation.ceiling.items():
        table.add_row(f"Ceiling {key}", f"{share:.1f}")
    counts = (
        f"Last epoch ({evaluation.epoch}), {evaluation.videos} videos, {evaluation.spans} spans, "
        f"folds {evaluation.folds}"
    )
    results.print(
        Text(counts, "bold"), table, *(Text(n, "dim") for n in evaluation.notes), sep="\n"
    )
