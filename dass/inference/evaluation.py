"""Scores a run on a split's test videos."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dass.data.classes import ClassNames
from dass.data.dataset import DataSet, Split, Video
from dass.data.partial_labels import UNLABELLED
from dass.data.subjects import SUPPLIED
from dass.errors import DassError, some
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
    folds: str = SUPPLIED  # how the splits were made
    classes: Sequence[str] = ()  # the run's

    @property
    def title(self) -> str:
        if self.epoch is None:
            return f"{self.model}, split {self.split}, imported weights, folds {self.folds}"
        epoch = f"last epoch ({self.epoch})"
        if self.epoch_choice != LAST:
            epoch = f"epoch {self.epoch}, {CHOSEN_ON[self.epoch_choice]}"
        return f"{self.model}, split {self.split}, seed {self.seed}, {epoch}, folds {self.folds}"

    def as_json(self) -> dict[str, Any]:
        return {
            **scores_as_json(self.scores),
            "model": self.model,
            "split": self.split,
            "folds": self.folds,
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
    is_own_data = data is None or Path(data).resolve() == Path(config.data)
    if data is not None:
        own = dataclasses.replace(own, layout=None)
    elif not Path(data := config.data).is_dir():
        raise DassError(f"{data}: the run's data set is no longer there; pass --data")
    given = own.overridden(options)
    number = config.split if split is None else split
    videos = DataSet(
        data,
        given,
        [number],
        test_only=True,
        channels=record.channels,
        columns=record.columns,
        additions=record.additions if is_own_data else None,
    ).split(number)
    videos.notes.extend(_refuse_seen(record, videos, is_own_data))
    if videos.data.division.is_new:
        count = len(videos.data.folds)
        videos.notes.append(
            f"{data} has no splits, so {count} were made, and this is fold {number}."
        )
    return evaluate_split(predictor, videos, number, background, protocol)


def _refuse_seen(record: RunRecord, videos: Split, is_own_data: bool) -> list[str]:
    """Refuses a test video that the run has learned from. Returns a note if that is unknown."""
    doubtful = []
    for seen, how in ((record.training_videos, "trained"), (record.validation_videos, "validated")):
        names = {record.features[name]: name for name in seen if name in record.features}
        for video in videos.test:
            refusal = f"{video.path}: the run was {how} on this video"
            if (name := names.get(video.stored.digest)) is not None:
                alias = "" if name == video.name else f" under the name {name}"
                raise DassError(f"{refusal}{alias}, so cannot be tested on it")
            if video.name not in seen:
                continue
            # The features may have been made anew. Boundaries do not agree by chance.
            has_labels = seen[video.name] == label_digest(video, videos.classes.names)
            has_boundaries = video.labels.min() != video.labels.max()
            if (has_labels and has_boundaries) or (not names and (has_labels or is_own_data)):
                alike = "name and labels" if has_labels else "name"
                raise DassError(f"{refusal}, by its {alike}; rename it if it is another recording")
            if not names:
                doubtful.append(video.name)
    note = "The run is too old to tell whether these are its training videos of the same names"
    return [f"{note}: {some(doubtful)}."] if doubtful else []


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
    notes, folds = [*videos.notes, *predictor.notes], videos.data.division.describe()
    if record.imported_from is not None:
        notes.append(f"Which videos {record.imported_from} was trained on is not known.")
        return Evaluation(
            *scored, config.model, number, None, None, notes, folds=folds, classes=record.classes
        )
    if not record.training_videos:
        notes.append("Which videos the sites trained on is not known.")
    seed, epoch = config.seed, predictor.epoch
    return Evaluation(
        *scored,
        config.model,
        number,
        seed,
        epoch,
        notes,
        config.choose_epoch,
        folds,
        record.classes,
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
