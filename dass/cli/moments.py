import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from dass.cli import common, settings
from dass.cli.common import computing, results, say

if TYPE_CHECKING:
    from dass.data.features import Features
    from dass.moments import Evaluation, Finder, Moment

app = typer.Typer(help="Find a moment by a sentence, and detect actions.", no_args_is_help=True)

_PRESET = "By default the preset's."
_Run = Annotated[Path, typer.Argument(metavar="RUN", help="What `dass moments train` wrote.")]
_Input = Annotated[Path, typer.Argument(metavar="INPUT", help="A file of features, or a video.")]
_Durations = Annotated[
    list[str] | None,
    typer.Option(help="For Charades-STA: a table with the columns id and length. Repeatable."),
]
_Duration = Annotated[float | None, typer.Option(help="The video's length in seconds, for times.")]
_Map = Annotated[Path | None, typer.Option("--map", help="Draw the score map in this .png file.")]
_MAX_MARKS = 10


@app.command()
@settings.with_flags(settings.FEATURES, settings.LABELS, settings.FOLDS)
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
    model: Annotated[
        str, typer.Option(help="2d-tan finds sentences; s-2d-tan detects actions.")
    ] = "2d-tan",
    preset: Annotated[
        str,
        typer.Option(
            help="small, for a CPU; charades, activitynet or tacos; for s-2d-tan, published."
        ),
    ] = "small",
    split: Annotated[int, typer.Option(help="Which train and test lists of a labelled set.")] = 1,
    train_sentences: Annotated[
        str | None, typer.Option(help="A file as Charades-STA, ActivityNet Captions or TACoS has.")
    ] = None,
    test_sentences: Annotated[str | None, typer.Option(help="Another, of other videos.")] = None,
    durations: _Durations = None,
    glove: Annotated[
        str | None, typer.Option(help="A file of word vectors. By default they are learned.")
    ] = None,
    text_encoder: Annotated[
        str | None,
        typer.Option(help="A sentence encoder's name on the Hugging Face hub, or folder."),
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A setting, such as clips=128. Repeatable."),
    ] = None,
    epochs: Annotated[int | None, typer.Option(help=_PRESET)] = None,
    batch_size: Annotated[int | None, typer.Option(help=_PRESET)] = None,
    learning_rate: Annotated[float | None, typer.Option(help=_PRESET)] = None,
    seed: Annotated[int | None, typer.Option(help="By default 0.")] = None,
    resume: common.Resume = False,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    backend: common.Backend = None,
    threads: common.Threads = None,
) -> None:
    """Train on sentences or labels, and score the test videos beside a baseline that is blind."""
    from dass import moments
    from dass.cli.task_progress import TerminalTaskMonitor
    from dass.data import ReadOptions

    changes: dict[str, Any] = {"model": model, "glove": glove, "text_encoder": text_encoder}
    changes |= {
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "seed": seed,
    }
    changes = {name: value for name, value in changes.items() if value is not None}
    config = moments.Config.preset(preset, **changes | common.parse_options(option))
    source = moments.Source(
        str(data), split, train_sentences, test_sentences, durations or [], ReadOptions(**flags)
    )
    with computing(backend, threads), TerminalTaskMonitor() as monitor:
        evaluation = moments.train(
            source, out, config, resume=resume, overwrite=overwrite, device=device, monitor=monitor
        )
    _print_scores(evaluation)


@app.command("eval")
@settings.with_flags(settings.FEATURES, settings.LABELS)
def evaluate(
    flags: dict[str, Any],
    run: _Run,
    data: Annotated[Path | None, typer.Option(help="By default the run's own.")] = None,
    split: Annotated[int | None, typer.Option(help="By default the run's own.")] = None,
    sentences: Annotated[Path | None, typer.Option(help="Another file of test sentences.")] = None,
    durations: _Durations = None,
    as_json: common.AsJson = False,
    device: common.Device = None,
    backend: common.Backend = None,
    threads: common.Threads = None,
) -> None:
    """Score a run on videos that it was not trained on."""
    from dass.cli.task_progress import TerminalTaskMonitor
    from dass.moments import evaluate_run

    given: dict[str, Any] = {
        "data": data,
        "split": split,
        "sentences": sentences,
        "durations": durations,
    }
    with computing(backend, threads), TerminalTaskMonitor() as monitor:
        evaluation = evaluate_run(run, device=device, monitor=monitor, **given, **flags)
    if as_json:
        print(json.dumps(evaluation.as_json(), indent=2))
    else:
        _print_scores(evaluation)


@app.command()
@settings.with_flags(settings.FEATURES)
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
    from dass.moments import load
    from dass.report.timeline import check_picture

    check_picture(score_map, overwrite)
    with computing(None, threads):
        finder, times = load(run, device), {"fps": flags.get("fps"), "duration": duration}
        features = _open(finder, source, weights, flags)
        found = finder.find(features, sentence, top, **times)
        if score_map:
            scores = finder.sentence_scores(features, [sentence])[0]
            finder.draw(score_map, features, scores, sentence, found[:_MAX_MARKS], **times)
    _print_moments(found, finder, as_json)


@app.command()
@settings.with_flags(settings.FEATURES)
def detect(
    flags: dict[str, Any],
    run: _Run,
    source: _Input,
    action: Annotated[str | None, typer.Option(help="Only this class.")] = None,
    min_score: Annotated[float, typer.Option(min=0, max=1, help="Leave out lower ones.")] = 0.1,
    top: Annotated[int | None, typer.Option(min=1, help="At most this many.")] = None,
    duration: _Duration = None,
    score_map: _Map = None,
    as_json: common.AsJson = False,
    weights: common.MovedWeights = None,
    overwrite: common.Overwrite = False,
    device: common.Device = None,
    threads: common.Threads = None,
) -> None:
    """Print each occurrence of every action, or of one."""
    from dass.moments import load
    from dass.report.timeline import check_picture

    check_picture(score_map, overwrite)
    with computing(None, threads):
        finder, times = load(run, device), {"fps": flags.get("fps"), "duration": duration}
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
    from dass.cli.task_progress import TerminalTaskMonitor
    from dass.video import VideoReader

    with TerminalTaskMonitor() as monitor:
        device = finder.network.video.spans.device
        reader = VideoReader(
            finder.record.extraction, device, weights=weights or (), monitor=monitor
        )
        return reader.features(source, fps=flags.get("fps"))


def _print_moments(found: "list[Moment]", finder: "Finder", as_json: bool) -> None:
    for note in finder.notes:
        say(note, "yellow")
    if as_json:
        print(json.dumps([moment._asdict() for moment in found], indent=2))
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
