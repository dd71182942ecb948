"""Scores a run on a split's test videos."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dass.data.classes import ClassNames
from dass.data.dataset import DataSet, Split, Video
from dass.data.options import ALL, BACKGROUND, BY_TIME, SplitName
from dass.data.partial_labels import UNLABELLED
from dass.data.subjects import SUPPLIED
from dass.data.videos import SeenFrames
from dass.errors import DassError, some
from dass.inference.predictor import Predictor, load
from dass.metrics.comparison import Comparison
from dass.metrics.labelling import Labelling, present_classes, renumbered
from dass.metrics.scores import check_protocol
from dass.report.predictions import write_prediction
from dass.report.tables import scores_as_json
from dass.report.timeline import write_timeline
from dass.runs.config import LAST, TEST, VALIDATION
from dass.runs.record import RunRecord, Seen, SegmentationFolder, label_digest

# A run's own picture is for a first look. `dass eval` draws every video.
_VIDEOS_DRAWN = 12
CHOSEN_ON = {
    VALIDATION: "chosen on validation videos",
    TEST: "CHOSEN ON THE TEST VIDEOS, which inflates the scores",
}


@dataclass(frozen=True)
class Evaluation:
    """A run's predictions for some videos, and their `scores`, `by_class` and `by_video`."""

    comparison: Comparison
    model: str
    split: SplitName
    seed: int | None  # this and the epoch are unknown for imported weights
    epoch: int | None
    notes: list[str]
    epoch_choice: str = LAST
    folds: str = SUPPLIED  # how the splits were made
    classes: Sequence[str] = ()  # the run's

    @property
    def scores(self) -> Any:
        """`Scores`, or a multi-label run's `TrackScores`."""
        return self.comparison.scores

    @property
    def by_class(self) -> dict[str, dict[str, float]]:
        return self.comparison.by_class

    @property
    def by_video(self) -> dict[str, dict[str, float]]:
        return self.comparison.by_video

    @property
    def truths(self) -> dict[str, list[Any]]:
        return self.comparison.truths

    @property
    def predictions(self) -> dict[str, list[Any]]:
        return self.comparison.predictions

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
            **scores_as_json(self.comparison),
            "model": self.model,
            "split": self.split,
            "folds": self.folds,
            "seed": self.seed,
            "epoch": self.epoch,
            "epoch_choice": "unknown" if self.epoch is None else self.epoch_choice,
            "test_videos": list(self.comparison.true),
            "notes": self.notes,
        }


def evaluate_run(
    run: Path | str,
    *,
    data: Path | str | None = None,
    split: SplitName | None = None,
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
        split: The number of the split, or "all" for every video.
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
    is_own_data = data is None or Path(data).resolve() == Path(config.data)
    number = config.split if split is None else split
    if data is None and config.split == ALL:
        raise DassError(f"{run}: was trained on all its videos; pass --data with others")
    own = dataclasses.replace(config.reading().among(record.classes), poses=None)
    if not (is_own_data and config.group_by == BY_TIME) or number == ALL:
        own = dataclasses.replace(own, folds=None, group_by=None)
    if background and any(background):
        own = dataclasses.replace(own, background=list(background))
    if data is not None:
        own = dataclasses.replace(own, layout=None)
    elif not Path(data := config.data).is_dir():
        raise DassError(f"{data}: the run's data set is no longer there; pass --data")
    given = own.overridden(options | {"multi_label": config.multi_label})
    videos = DataSet(
        data,
        given,
        [number],
        test_only=True,
        channels=record.channels,
        columns=record.columns,
        poses=record.poses,
        additions=record.additions if is_own_data and number != ALL else None,
    ).split(number)
    videos.notes.extend(videos.data.coverage + refuse_seen(record.seen(), videos, is_own_data))
    if videos.data.division.is_new and number != ALL:
        count = len(videos.data.folds)
        videos.notes.append(
            f"{data} has no splits, so {count} were made, and this is fold {number}."
        )
    return evaluate_split(predictor, videos, number, background, protocol)


def refuse_seen(learned: Sequence[Seen], videos: Split, is_own_data: bool) -> list[str]:
    """Refuses a test video that a model has learned from. Returns a note if that is unknown."""
    doubtful = []
    for seen in learned:
        frames = SeenFrames({digest: name for name, digest in seen.features.items()})
        for video in videos.test:
            refusal = f"{video.path}: the run was {seen.how} on this video"
            if (name := frames.name_of(video.stored.digest)) is not None:
                alias = "" if name == video.name else f" under the name {name}"
                raise DassError(f"{refusal}{alias}, so cannot be tested on it")
            if video.name not in seen.labels:
                continue
            # The features may have been made anew. Boundaries do not agree by chance.
            has_labels = seen.labels[video.name] == label_digest(video, videos.classes.names)
            has_boundaries = (video.labels != video.labels[0]).any()
            is_old = not seen.features
            if (has_labels and has_boundaries) or (is_old and (has_labels or is_own_data)):
                alike = "name and labels" if has_labels else "name"
                raise DassError(f"{refusal}, by its {alike}; rename it if it is another recording")
            if is_old:
                doubtful.append(video.name)
    note = "The run is too old to tell whether these are its training videos of the same names"
    return [f"{note}: {some(doubtful)}."] if doubtful else []


def check_features(record: RunRecord, videos: Split) -> None:
    """Refuses features of another kind than the run's."""
    every = [*videos.test, *videos.train]
    for video in every if record.extraction else ():
        assert record.extraction is not None
        record.extraction.check(video.stored.origin, video.stored.source)
    if videos.channels != record.channels:
        raise DassError(
            f"{every[0].path}: has {videos.channels} channels, but the model takes "
            f"{record.channels}"
        )


def evaluate_split(
    predictor: Predictor,
    videos: Split,
    number: SplitName,
    background: Sequence[str] | None = None,
    protocol: str | None = None,
) -> Evaluation:
    record, config = predictor.record, predictor.record.config
    check_features(record, videos)
    # Classes are matched by name, since another mapping may order the classes differently.
    known, names = ClassNames(record.classes, ""), list(videos.classes.names)
    occurring = {label for video in videos.test for label in present_classes(video.labels)}
    for label, name in enumerate(names):
        index = known.find(name)
        if index is None and _has_merged_class(record):
            index = record.classes.index(UNLABELLED)
        if index is None and label in occurring:
            raise DassError(f"{videos.classes.source}: the run has no class {name!r}")
        names[label] = name if index is None else record.classes[index]

    compared = compare(predictor, videos.test, names, background, protocol)
    notes = [*videos.notes, *_describe_missed(compared, record), *predictor.notes]
    folds = videos.data.division.describe()
    if record.imported_from is not None:
        notes.append(f"Which videos {record.imported_from} was trained on is not known.")
        return Evaluation(
            compared, config.model, number, None, None, notes, folds=folds, classes=record.classes
        )
    if record.federation and not record.training_videos:
        notes.append("Which videos the sites trained on is not known.")
    if not all(seen.labels for seen in record.inherited):
        notes.append("Which videos the run that it started from was trained on is not known.")
    details = config.seed, predictor.epoch, notes, config.choose_epoch, folds, record.classes
    return Evaluation(compared, config.model, number, *details)


def _describe_missed(compared: Comparison, record: RunRecord) -> list[str]:
    """Warns of a model that finds nothing, which is what partial labels teach."""
    true, found = (
        {name for own in side.values() for name in own.present()} - set(compared.background)
        for side in (compared.true, compared.predicted)
    )
    warning = (
        "Warning: the model predicts background for every frame. If only some bouts were labelled "
        "for training, pass --gaps unknown; otherwise train for more --epochs."
    )
    return [warning] if true and not found and record.config.gaps == BACKGROUND else []


def compare(
    predictor: Predictor,
    videos: Sequence[Video],
    names: Sequence[str],
    background: Sequence[str] | None = None,
    protocol: str | None = None,
) -> Comparison:
    """Covers every frame, also if the model subsamples. The videos' labels index `names`."""
    record, true, predicted = predictor.record, {}, {}
    places = {name: index for index, name in enumerate(record.classes)}
    numbers = [places.get(name, 0) for name in names]
    for video in videos:
        predicted[video.name] = found = predictor.decode(video.stored)
        if found.is_multi_label:
            true[video.name] = Labelling(names, video.labels, found.times).tracks(record.classes)
        else:
            values = renumbered(video.labels, numbers)
            true[video.name] = Labelling(record.classes, values, found.times)
    protocol = protocol or record.config.protocol
    check_protocol(protocol)
    return Comparison(true, predicted, background_of(record, background), protocol)


def background_of(record: RunRecord, wanted: Sequence[str] | None = None) -> list[str]:
    """The classes that edit and F1 leave out, by default the run's own."""
    known = ClassNames(record.classes, "the run's classes")
    if record.config.multi_label:
        return []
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
    compared = evaluation.comparison
    for video, labels in compared.predicted.items():
        write_prediction(folder.prediction(video), "txt", labels, video)
        if labels.is_multi_label:
            write_prediction(folder.probabilities(video), "npy", labels, video)
    sources = {"truth": compared.true, "prediction": compared.predicted}
    write_timeline(
        folder.timeline, sources, evaluation.title, evaluation.classes, most=_VIDEOS_DRAWN
    )
