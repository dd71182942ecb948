"""`dass moments`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from dass import moments
from dass.cli import common
from dass.cli.common import computing, print_json, results, say, say_notes
from dass.cli.flags import FEATURES, LABELS, flag, flags_of, take, with_flags
from dass.cli.progress import working
from dass.data.options import ReadOptions
from dass.moments.config import PRESETS, Config, Source
from dass.report.timeline import check_picture
from dass.settings import MODEL_FLAGS

if TYPE_CHECKING:
    from dass.data.features import Features
    from dass.moments import Evaluation, Finder, Moment

app = typer.Typer(help="Find a moment by a sentence, and detect actions.", no_args_is_help=True)

_Run = Annotated[Path, typer.Argument(metavar="RUN", help="What `dass moments train` wrote.")]
_Input = Annotated[Path, typer.Argument(metavar="INPUT", help="A file of features, or a video.")]
_Duration = Annotated[float | None, typer.Option(help="The video's length in seconds, for times.")]
_Map = Annotated[Path | None, typer.Option("--map", help="Draw the score map in this .png file.")]
_OPTION_HELP = "Any other setting, such as clips=128. Repeatable."
_MAX_MARKS = 10


@app.command()
@with_flags(
    flags_of(Source),
    flags_of(Config, presets=[own for model in PRESETS.values() for own in model.values()]),
    {"options": flag(dict[str, Any], _OPTION_HELP, MODEL_FLAGS, "--option")},
    flags_of(ReadOptions),
)
def train(
    flags: dict[str, Any],
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA",
            help="A folder with features/, and groundTruth/ if there are no sentences.",
        ),
    ],
    out: common.RunOut,
    preset: Annotated[
        str,
        typer.Option(
            help="small, for a CPU. The papers' are charades, activitynet and tacos, or published "
            "for s-2d-tan."
        ),
    ] = "small",
    resume: common.Resume = False,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    backend: common.Backend = None,
    threads: common.Threads = None,
) -> None:
    """Train on sentences or labels, and score the test videos against a no-video baseline."""
    source = Source(
        str(data), **take(flags, Source), reading=ReadOptions(**take(flags, ReadOptions))
    )
    changes = flags.pop("options", {})
    config = Config.preset(preset, **flags | changes)
    with working(backend, threads) as monitor:
        evaluation = moments.train(
            source, out, config, resume=resume, overwrite=overwrite, device=device, monitor=monitor
        )
    _print_scores(evaluation)


@app.command("eval")
@with_flags({"durations": flags_of(Source)["durations"]}, FEATURES, LABELS)
def evaluate(
    flags: dict[str, Any],
    run: _Run,
    data: Annotated[Path | None, typer.Option(help="By default the run's data set.")] = None,
    split: Annotated[int | None, typer.Option(help="By default the run's split.")] = None,
    sentences: Annotated[Path | None, typer.Option(help="Another file of test sentences.")] = None,
    as_json: common.AsJson = False,
    device: common.Device = None,
    backend: common.Backend = None,
    threads: common.Threads = None,
) -> None:
    """Score a run on videos that it was not trained on."""
    with working(backend, threads) as monitor:
        evaluation = moments.evaluate_run(
            run,
            data=data,
            split=split,
            sentences=sentences,
            device=device,
            monitor=monitor,
            **flags,
        )
    if as_json:
        print_json(evaluation.as_json())
    else:
        _print_scores(evaluation)


@app.command()
@with_flags(FEATURES)
def find(
    flags: dict[str, Any],
    run: _Run,
    source: _Input,
    sentence: str,
    top: Annotated[int, typer.Option(min=1, help="How many spans to print.")] = 5,
    duration: _Duration = None,
    score_map: _Map = None,
    as_json: common.AsJson = False,
    weights: common.MovedWeights = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Print the spans that a sentence fits best."""
    check_picture(score_map, overwrite)
    with computing(None, threads):
        finder, times = moments.load(run, device), {"fps": flags.get("fps"), "duration": duration}
        features = _open(finder, source, weights, flags)
        found = finder.find(features, sentence, top, **times)
        if score_map:
            scores = finder.sentence_scores(features, [sentence])[0]
            finder.draw(score_map, features, scores, sentence, found[:_MAX_MARKS], **times)
    _print_moments(found, finder, as_json)


@app.command()
@with_flags(FEATURES)
def detect(
    flags: dict[str, Any],
    run: _Run,
    source: _Input,
    action: Annotated[str | None, typer.Option(help="Only this class.")] = None,
    min_score: Annotated[float, typer.Option(min=0, max=1, help="The lowest score shown.")] = 0.1,
    top: Annotated[int | None, typer.Option(min=1, help="The most spans to print.")] = None,
    duration: _Duration = None,
    score_map: _Map = None,
    as_json: common.AsJson = False,
    weights: common.MovedWeights = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Print each occurrence of every action, or of one."""
    check_picture(score_map, overwrite)
    with computing(None, threads):
        finder, times = moments.load(run, device), {"fps": flags.get("fps"), "duration": duration}
        name, features = finder.class_named(action), _open(finder, source, weights, flags)
        found = [m for m in finder.detect(features, name, **times) if m.score >= min_score][:top]
        if score_map:
            scores, classes = finder.action_scores(features)
            scores = scores * classes[:, finder.record.classes.index(name)] if name else scores
            title = name or "any action"
            finder.draw(score_map, features, scores, title, found[:_MAX_MARKS], **times)
    if not found:
        say(f"Nothing has a score of {min_score:g}; a lower --min-score lists more.")
    _print_moments(found, finder, as_json)


def _open(
    finder: "Finder", source: Path, weights: list[Path] | None, flags: dict[str, Any]
) -> "Features":
    from dass.data import features, video_files

    if not video_files.names_videos(source, features.SUFFIXES):
        return finder.open(source, **flags)
    from dass.video import VideoReader

    with working(None, None) as monitor:
        device = finder.network.video.spans.device
        reader = VideoReader(
            finder.record.extraction, device, weights=weights or (), monitor=monitor
        )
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
    counts = (
        f"Last epoch ({evaluation.epoch}), {evaluation.videos} videos, {evaluation.spans} spans"
    )
    results.print(
        Text(counts, "bold"), table, *(Text(n, "dim") for n in evaluation.notes), sep="\n"
    )
