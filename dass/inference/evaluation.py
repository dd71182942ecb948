"""Scores a run on a split's test videos."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dass.data.classes import ClassNames
from dass.data.dataset import DataSet, Split, Video
from dass.data.partial_labels import UNLABELLED
from dass.errors import DassError
from dass.inference.predictor import Predictor, load
from dass.metrics import Scores, evaluate
from dass.report.predictions import write_labels
from dass.report.tables import scores_as_json
from dass.report.timeline import write_timeline
from dass.runs.config import LAST, TEST, VALIDATION
from dass.runs.record import RunRecord, SegmentationFolder, label_digest

CHOSEN_ON = {
    VALIDATION: "chosen on validation videos",
    TEST: "CHOSEN ON THE TEST VIDEOS, which inflates the scores",
}


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    truths: dict[str, list[str]]
    predictions: dict[str, list[str]]
    model: str
    split: int
    seed: int | None  # this and the epoch are unknown for imported weights
    epoch: int | None
    notes: list[str]
    epoch_choice: str = LAST
    classes: Sequence[str] = ()  # the run's

    @property
    def title(self) -> str:
        if self.epoch is None:
            return f"{self.model}, split {self.split}, imported weights"
        epoch = f"last epoch ({self.epoch})"
        if self.epoch_choice != LAST:
            epoch = f"epoch {self.epoch}, {CHOSEN_ON[self.epoch_choice]}"
        return f"{self.model}, split {self.split}, seed {self.seed}, {epoch}"

    def as_json(self) -> dict[str, Any]:
        return {
            **scores_as_json(self.scores),
            "model": self.model,
            "split": self.split,
            "seed": self.seed,
            "epoch": self.epoch,
            "epoch_choice": "unknown" if self.epoch is None else self.epoch_choice,
            "test_videos": list(self.truths),
            "notes": self.notes,
        }


def evaluate_run(
    run: Path | str,
    *,
    data: Path | str | None = None,
    split: int | None = None,
    background: Sequence[str] | None = None,
    protocol: str | None = None,
    device: str | None = None,
    **options: Any,
) -> Evaluation:
    """Scores a run on a split's test videos. It refuses a video that the run has trained on.

    Every argument that is left out is taken from the run's own settings.

    Args:
        run: The run's folder.
        data: The data set's folder.
        split: The number of the split.
        background: The classes that edit and F1 leave out. The first also labels the frames
            between segments.
        protocol: "mstcn" or "legacy", for where the last segment ends.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        **options: Keywords of `ReadOptions`, for reading the data set.

    Returns:
        The `scores`, and each video's `truths` and `predictions` as a class name for each frame.
    """
    predictor = load(run, device)
    record, config = predictor.record, predictor.record.config
    if not config.data and (data is None or split is None):
        raise DassError(f"{run}: has no data set of its own; pass --data and --split")
    own = dataclasses.replace(config.reading(), folds=None, group_by=None)
    if background and any(background):
        own = dataclasses.replace(own, background=list(background))
    if data is not None:
        own = dataclasses.replace(own, layout=None)
    elif not Path(data := config.data).is_dir():
        raise DassError(f"{data}: the run's data set is no longer there; pass --data")
    given = own.overridden(options)
    number = config.split if split is None else split
    videos = DataSet(
        data, given, [number], test_only=True, channels=record.channels, columns=record.columns
    ).split(number)
    for video in videos.test:
        digest = label_digest(video, videos.classes.names)
        for seen, how in (
            (record.training_videos, "trained"),
            (record.validation_videos, "validated"),
        ):
            if seen.get(video.name) == digest:
                raise DassError(
                    f"{video.path}: the run was {how} on this video, so cannot be tested on it"
                )
    if videos.data.makes_splits:
        count = len(videos.data.folds)
        videos.notes.append(
            f"{data} has no splits, so {count} were made, and this is fold {number}."
        )
    return evaluate_split(predictor, videos, number, background, protocol)


def evaluate_split(
    predictor: Predictor,
    videos: Split,
    number: int,
    background: Sequence[str] | None = None,
    protocol: str | None = None,
) -> Evaluation:
    record, config = predictor.record, predictor.record.config
    if record.extraction:
        for video in videos.test:
            record.extraction.check(video.stored.origin, video.stored.source)
    if videos.channels != record.channels:
        raise DassError(
            f"{videos.test[0].path}: has {videos.channels} channels, but the model takes "
            f"{record.channels}"
        )
    # Classes are matched by name, since another mapping may order the classes differently.
    known, names = ClassNames(record.classes, ""), list(videos.classes.names)
    for label in sorted({label for video in videos.test for label in video.labels.tolist()}):
        index = known.find(names[label])
        if index is None and _has_merged_class(record):
            index = record.classes.index(UNLABELLED)
        if index is None:
            raise DassError(f"{videos.classes.source}: the run has no class {names[label]!r}")
        names[label] = record.classes[index]

    scored = score_videos(predictor, videos.test, names, background, protocol)
    notes = [*videos.notes, *predictor.notes]
    if record.imported_from is not None:
        notes.append(f"Which videos {record.imported_from} was trained on is not known.")
        return Evaluation(*scored, config.model, number, None, None, notes, classes=record.classes)
    if not record.training_videos:
        notes.append("Which videos the sites trained on is not known.")
    seed, epoch = config.seed, predictor.epoch
    return Evaluation(
        *scored, config.model, number, seed, epoch, notes, config.choose_epoch, record.classes
    )


class Scored(NamedTuple):
    scores: Scores
    truths: dict[str, list[str]]
    predictions: dict[str, list[str]]


def score_videos(
    predictor: Predictor,
    videos: Sequence[Video],
    names: Sequence[str],
    background: Sequence[str] | None = None,
    protocol: str | None = None,
) -> Scored:
    """Scores every frame, also if the model subsamples. The videos' labels index `names`."""
    truths = {video.name: [names[i] for i in video.labels.tolist()] for video in videos}
    predictions = {video.name: predictor.predict(video.stored) for video in videos}
    scores = evaluate(
        truths.values(),
        predictions.values(),
        background=background_of(predictor.record, background),
        protocol=protocol or predictor.record.config.protocol,
    )
    return Scored(scores, truths, predictions)


def background_of(record: RunRecord, wanted: Sequence[str] | None = None) -> list[str]:
    """The classes that edit and F1 leave out, by default the run's own."""
    known = ClassNames(record.classes, "the run's classes")
    if wanted is not None:
        return known.background(wanted)
    own = record.config.background
    if not _has_merged_class(record):
        return known.background(own)
    kept = own and [name for name in own if known.find(name) is not None]
    return list(dict.fromkeys([*known.background(kept), UNLABELLED]))


def _has_merged_class(record: RunRecord) -> bool:
    return record.labelled is not None and UNLABELLED in record.classes


def write_predictions(folder: SegmentationFolder, evaluation: Evaluation) -> None:
    for video, labels in evaluation.predictions.items():
        write_labels(folder.prediction(video), labels)
    write_timeline(
        folder.timeline,
        evaluation.predictions,
        evaluation.truths,
        evaluation.title,
        evaluation.classes,
    )
