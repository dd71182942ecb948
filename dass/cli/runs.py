"""The commands that use a run or its predictions: predict, eval, score, export and import."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import dass
from dass import video
from dass.cli.common import AsJson, Run, RunOut, computing, print_json, results, say, say_notes
from dass.cli.federate import print_scores
from dass.cli.flags import (
    BACKEND,
    DEVICE,
    FEATURES,
    LABELS,
    MOVED_WEIGHTS,
    OVERWRITE,
    RUNS_OWN_DATA,
    TRACKS,
    UNKNOWN_FRAMES,
    Flags,
    argument,
    flag,
    flags_of,
    split_flag,
    take,
    with_flags,
)
from dass.cli.progress import working
from dass.data import features, video_files
from dass.metrics.comparison import Comparison
from dass.report.folders import score_folders
from dass.report.tables import scores_as_json, scores_table
from dass.report.timeline import Pictures
from dass.runs.config import TrainConfig

if TYPE_CHECKING:
    from dass.federated.rounds import Scored

_OUT_HELP = (
    "A file of segments (.csv, .json, ELAN's .eaf, WebVTT's .vtt, BORIS's .boris), of a label per "
    "frame (.txt), of probabilities (.npy) or with a timeline (.png, .svg, .pdf). For a folder of "
    "inputs, a folder."
)
_FORMAT_HELP = (
    "One of those endings, by default txt in a folder; probabilities, for a .csv with a row for "
    "each frame; or mstcn, for MS-TCN's files."
)
_IMPORT_HELP = (
    "What the weights do not show: first_stage, first_dilation, window and scale for dass; "
    "dataset, num_soft_lbp and use_lbp for bcn; window for asformer; config=FILE or dataset for "
    "diffact and fact. Repeatable."
)
_TIMELINE = {
    "timeline": flag(Path, "Also draw a timeline of every video, in this .png, .svg or .pdf file."),
    "ethogram": flag(Path, "The same, with a row for each class."),
} | OVERWRITE


def _take_pictures(flags: Flags) -> Pictures:
    pictures = Pictures(**take(flags, Pictures._fields))
    pictures.check(flags.pop("overwrite", False))
    return pictures


def _draw(pictures: Pictures, compared: Comparison, title: str, classes: Iterable[str]) -> None:
    pictures.write({"truth": compared.true, "prediction": compared.predicted}, title, classes)


@with_flags(
    _TIMELINE | MOVED_WEIGHTS | DEVICE | BACKEND | FEATURES,
    file_format=flag(str, _FORMAT_HELP, name="--format"),
)
def predict(
    flags: Flags,
    run: Run,
    source: Annotated[Path, argument("INPUT", "A video or feature file, or a folder of them.")],
    out: Annotated[Path, typer.Option(help=_OUT_HELP)],
) -> None:
    """Find the named, timed segments of new videos."""
    from dass.inference.files import predict_files
    from dass.runs.folder import is_image_run

    device, options = flags.pop("device", None), take(flags, MOVED_WEIGHTS)
    written, failures = [out], list[str]()
    with computing(flags):
        if is_image_run(run):
            from dass.federated import images

            notes = (model := images.ImageModel(run, device)).notes
            images.predict_file(model, source, out, **take(flags, OVERWRITE))
        else:
            notes = (predictor := dass.load(run, device)).notes
            suffixes = (".npy",) if predictor.record.extraction else features.SUFFIXES
            if video_files.names_videos(source, suffixes):
                outputs = take(flags, [*_TIMELINE, "file_format", "fps"])
                with working(options):
                    reader = video.VideoPredictor(predictor, **options)
                    written, failures = reader.predict_files(source, out, **outputs)
            else:
                written = predict_files(predictor, source, out, **flags)
    say_notes(notes)
    say(f"Wrote {written[0]}." if len(written) == 1 else f"Wrote {len(written)} files to {out}.")
    if failures:
        raise typer.Exit(1)


@with_flags(
    RUNS_OWN_DATA | _TIMELINE | DEVICE | BACKEND | FEATURES | LABELS | UNKNOWN_FRAMES,
    {"split": split_flag("The split, or all for every video. By default the run's.")},
    protocol=flag(str, "mstcn or legacy, as for `dass train`. By default the run's."),
)
def evaluate(flags: Flags, run: Run, as_json: AsJson = False) -> None:
    """Score a run on a split's test videos."""
    from dass.runs.folder import is_image_run

    pictures = _take_pictures(flags)
    result: Scored
    with computing(flags):
        if is_image_run(run):
            from dass.federated import images

            result = images.evaluate(images.ImageModel(run, flags.get("device")), flags.get("data"))
        else:
            result = dass.training.evaluate_run(run, **flags)
            _draw(pictures, result.comparison, result.title, result.classes)
    if as_json:
        print_json(result.as_json())
    else:
        print_scores(result)


@with_flags(_TIMELINE | take(flags_of(TrainConfig), ["protocol"]) | FEATURES | LABELS | TRACKS)
def score(
    flags: Flags,
    truth: Annotated[Path, argument("TRUTH", "A label file, a folder of them, or a data set.")],
    predictions: Annotated[Path, argument("PREDICTIONS", "A file, a folder of them, or a run.")],
    as_json: AsJson = False,
) -> None:
    """Score prediction files, from any model, against true labels."""
    pictures = _take_pictures(flags)
    result = score_folders(truth, predictions, **flags)
    if any(pictures):
        _draw(pictures, result.comparison, str(predictions), result.classes())
    if as_json:
        print_json(scores_as_json(result.comparison) | {"notes": result.notes})
    else:
        results.print(scores_table(result.comparison, str(predictions), result.notes))


@with_flags(OVERWRITE)
def export(
    flags: Flags,
    run: Run,
    out: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    labels: Annotated[bool, typer.Option(help="Also give the labels of dass predict.")] = True,
) -> None:
    """Write a run as ONNX, for videos of any length."""
    say_notes(dass.training.export_run(run, out, labels=labels, **flags))
    say(f"Wrote {out}, and checked it in ONNX Runtime.")


@with_flags(
    OVERWRITE,
    model=flag(str, "The model's name, such as mstcn. By default what the keys show."),
    options=flag(dict[str, Any], _IMPORT_HELP, name="--option"),
    post_processor=flag(Path, "For bcn, the checkpoint of its resized barrier network."),
    subsample=flag(int, "N, if it was trained on every Nth frame: 2 for 50 Salads. By default 1."),
    fps=FEATURES["fps"],
)
def import_checkpoint(
    flags: Flags,
    checkpoint: Annotated[Path, argument("CHECKPOINT", "A state dict that torch.save wrote.")],
    mapping: Annotated[Path, typer.Option(help="The mapping.txt that it was trained with.")],
    out: RunOut,
) -> None:
    """Make a run from a checkpoint of the original MS-TCN, ASFormer, ASRF or another peer."""
    record = dass.training.import_run(checkpoint, mapping, out, **flags)
    say(
        f"Wrote {out}: {record.config.model}, {record.channels} channels, {len(record.classes)} "
        "classes."
    )
    if record.subsample == 1:
        say("If it was trained on every second frame, as for 50 Salads, import with --subsample 2.")
