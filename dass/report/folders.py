"""Scores a folder of prediction files against a folder of true labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dass.data.annotations import from_frame_labels
from dass.data.classes import ClassNames, read_mapping, resolve_labels
from dass.data.readers.lines import read_label_lines
from dass.errors import DassError
from dass.files import visible_files
from dass.metrics.scores import FRAME_TOLERANCE, Scores, evaluate


@dataclass(frozen=True)
class FolderScores:
    scores: Scores
    truths: dict[str, list[str]]
    predictions: dict[str, list[str]]
    notes: list[str]


def score_folders(
    truth_folder: Path,
    prediction_folder: Path,
    *,
    background: Sequence[str] | None = None,
    protocol: str = "mstcn",
) -> FolderScores:
    """Scores every predicted video. The truth folder may hold others, such as training videos."""
    truth_files, prediction_files = _by_video(truth_folder), _by_video(prediction_folder)
    for video, path in prediction_files.items():
        if video not in truth_files:
            raise DassError(f"{path}: {truth_folder} has no labels for this video")
    lines = {
        path: read_label_lines(path)
        for video in prediction_files
        for path in (truth_files[video], prediction_files[video])
    }
    notes = []
    mapping = truth_folder.resolve().parent / "mapping.txt"
    if mapping.is_file():
        classes = read_mapping(mapping)
    else:
        classes, unknown = _classes_seen(
            [lines[truth_files[video]] for video in prediction_files],
            [lines[path] for path in prediction_files.values()],
            prediction_folder,
        )
        if unknown:
            notes.append(
                f"These predicted classes are in none of the true labels: {', '.join(unknown)}."
            )

    def labels(path: Path) -> list[str]:
        spans = from_frame_labels(path, lines[path]).spans
        return [classes.names[index] for index in resolve_labels(spans, classes, path)]

    truths, predictions = {}, {}
    for video, path in prediction_files.items():
        truths[video], predictions[video] = labels(truth_files[video]), labels(path)

    uneven = [video for video in truths if len(truths[video]) != len(predictions[video])]
    for video in uneven:
        if abs(len(truths[video]) - len(predictions[video])) > FRAME_TOLERANCE:
            raise DassError(
                f"{prediction_files[video]}: has {len(predictions[video])} frames, but "
                f"{truth_files[video]} has {len(truths[video])} labels"
            )
    if uneven:
        notes.append(
            f"{len(uneven)} predictions differ in length from their truth by at most "
            f"{FRAME_TOLERANCE} frames; missing frames count as wrong."
        )
    if len(truths) < len(truth_files):
        notes.append(f"Predictions cover {len(truths)} of the {len(truth_files)} labelled videos.")
    scores = evaluate(
        truths.values(),
        predictions.values(),
        background=classes.background(background),
        protocol=protocol,
    )
    return FolderScores(scores, truths, predictions, notes)


def _by_video(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in visible_files(folder):
        video = path.stem if path.suffix.lower() == ".txt" else path.name
        if files.setdefault(video, path) != path:
            raise DassError(f"{path}: {files[video].name} is a file for the same video")
    if not files:
        raise DassError(f"{folder}: holds no label files")
    return files


def _classes_seen(
    truths: list[list[tuple[int, str]]], predictions: list[list[tuple[int, str]]], folder: Path
) -> tuple[ClassNames, list[str]]:
    """Makes classes where there is no mapping. Also returns names that only predictions have."""
    true = ClassNames(sorted({name for lines in truths for _, name in lines}), "the truth")
    predicted = {name for lines in predictions for _, name in lines}
    unknown = sorted(name for name in predicted if true.find(name) is None)
    if all(name.isdigit() for name in predicted) != all(name.isdigit() for name in true.names):
        raise DassError(
            f"{folder}: either the predictions or the true labels use class numbers, while the "
            "others use class names"
        )
    return ClassNames([*true.names, *unknown], "the truth"), unknown
