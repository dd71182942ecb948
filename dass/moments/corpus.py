"""Reads a data set as videos with true spans, labelled with sentences or actions."""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dass.data import features
from dass.data.columns import chosen_by_user, describe_left_out, doubtful_columns
from dass.data.dataset import DataSet, PlainDataSet, Video
from dass.data.feature_files import FeatureFile, open_features
from dass.data.features import ASK_FOR_LAYOUT, Features, Scratch
from dass.data.folder import Files, feature_files
from dass.data.options import ReadOptions
from dass.data.origins import Extraction
from dass.data.splits import Fold
from dass.data.subjects import SUPPLIED, check_copies
from dass.errors import DassError, some
from dass.metrics.segments import segments
from dass.metrics.spans import Instance
from dass.moments.config import BINS, DETECTOR, Source
from dass.moments.sentences import Sentence, clean_spans, read_durations, read_sentences
from dass.moments.text import words_of

_VALUES_AT_ONCE = 2**22
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth".split()  # noqa: SIM905
TEMPLATES_NOTE = "The sentences are templates, made from the classes' names and their order."


def binned(features: Features) -> NDArray[np.float32]:
    """Averages the L2-normalised feature vectors into 256 bins, giving (256, channels)."""
    frames, step = features.frames, max(1, _VALUES_AT_ONCE // features.channels)
    # As in the authors' code, the bin edges are clipped to the last vector.
    edges = np.minimum(np.round(np.arange(BINS + 1) * frames / BINS).astype(int), frames - 1)
    starts, stops = edges[:-1], np.maximum(edges[1:], edges[:-1] + 1)
    sums = np.zeros((BINS, features.channels))
    for first in range(0, frames, step):
        part = features.read(first, first + step).T.astype(np.float64)
        part /= np.linalg.norm(part, axis=1, keepdims=True).clip(1e-12)
        for index in np.flatnonzero((starts < first + step) & (stops > first)):
            sums[index] += part[max(starts[index] - first, 0) : stops[index] - first].sum(0)
    return np.asarray(sums / (stops - starts)[:, None], np.float32)


@dataclass(frozen=True)
class Clock:
    """Converts between seconds and positions, which count feature vectors from 0."""

    positions: NDArray[np.float64]
    times: NDArray[np.float64]

    @staticmethod
    def of(features: Features, duration: float | None) -> "Clock | None":
        """Uses the features' timestamps, or else spreads the vectors evenly over `duration`."""
        if origin := features.origin:
            return Clock(np.arange(features.frames + 1.0), origin.times[origin.edges])
        if features.times is not None:
            return Clock(np.arange(features.frames + 1.0), features.times[: features.frames + 1])
        ends = np.array([0.0, features.frames])
        return Clock(ends, np.array([0, duration])) if duration else None

    def seconds(self, positions: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(np.interp(np.asarray(positions, float), self.positions, self.times))

    def position(self, seconds: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(np.interp(np.asarray(seconds, float), self.times, self.positions))


@dataclass(frozen=True)
class Annotated:
    name: str
    features: Features
    # The true spans, in feature vectors. Each is labelled with a sentence or a class.
    truths: list[Instance]

    def digest(self) -> str:
        """Identifies the video by its first features, as 0.5.0 did, and then by all of them."""
        start = hashlib.sha256(self.features.read(0, 64).tobytes()).hexdigest()[:16]
        return f"{start}:{self.features.digest}"


@dataclass(frozen=True)
class Corpus:
    train: list[Annotated]
    test: list[Annotated]
    notes: list[str] = field(default_factory=list)
    fps: float | None = None
    columns: list[str] | None = None
    extraction: Extraction | None = None
    # The segmentation data set behind the spans, if any. It may have a mapping and splits to save.
    labelled: DataSet | None = None
    folds: str = SUPPLIED  # how the splits were made

    @property
    def channels(self) -> int:
        return (self.train or self.test)[0].features.channels

    def as_begun(self, trained: Collection[str]) -> "Corpus":
        """Without the training videos that were labelled after a resumed run began."""
        added = self.labelled.division.additions if self.labelled else []
        late = [v.name for v in self.train if v.name in added and v.name not in trained]
        note = (
            f"These videos were labelled later, and the run does not train on them: {some(late)}."
        )
        train = [video for video in self.train if video.name not in late]
        return replace(self, train=train, notes=[*self.notes, note]) if late else self


def read_corpus(
    source: Source,
    model: str,
    *,
    test_only: bool = False,
    channels: int | None = None,
    columns: list[str] | None = None,
) -> Corpus:
    """Reads the videos and their spans. To test a run, pass its `channels` and `columns`."""
    if not (source.train_sentences or source.test_sentences):
        return _from_labels(source, model, test_only, channels, columns)
    if model == DETECTOR:
        raise DassError(f"{DETECTOR} learns from labels, not from files of sentences")
    if not source.test_sentences or not (test_only or source.train_sentences):
        raise DassError("pass both --train-sentences and --test-sentences")
    paths = [None if test_only else source.train_sentences, source.test_sentences]
    return _from_sentences(source, paths, channels, columns)


def _from_labels(
    source: Source, model: str, test_only: bool, channels: int | None, columns: list[str] | None
) -> Corpus:
    data = PlainDataSet(
        source.data,
        source.reading,
        [source.split],
        test_only=test_only,
        columns=columns,
        channels=channels,
    )
    names, background = data.classes.names, data.classes.background(source.reading.background)

    def annotated(video: Video) -> Annotated:
        runs = segments([names[label] for label in video.labels.tolist()])
        truths = [Instance(*run) for run in runs if run[0] not in background]
        return Annotated(
            video.name, video.stored, truths if model == DETECTOR else templates(truths)
        )

    split = data.split(source.split)
    train, test = ([annotated(video) for video in part] for part in (split.train, split.test))
    for name, part in (("test", test), *([] if test_only else [("training", train)])):
        if not any(video.truths for video in part):
            raise DassError(f"{source.data}: its {name} videos have only background")
    notes = data.notes + ([] if model == DETECTOR else [TEMPLATES_NOTE])
    folds = data.division.describe()
    return Corpus(train, test, notes, data.fps, data.columns, data.extraction, data, folds)


def templates(actions: Sequence[Instance]) -> list[Instance]:
    """Names a single action "cut tomato", and a repeated one "cut tomato the second time"."""
    totals, seen, found = Counter(each.label for each in actions), Counter[object](), []
    for each in actions:
        seen[each.label] += 1
        text, number = " ".join(words_of(str(each.label))) or "action", seen[each.label]
        if number > len(_ORDINALS):
            text += f" time number {number}"
        elif totals[each.label] > 1:
            text += f" the {_ORDINALS[number - 1]} time"
        found.append(each._replace(label=text))
    return found


def _from_sentences(
    source: Source, paths: list[str | None], channels: int | None, columns: list[str] | None
) -> Corpus:
    folder = feature_files(Path(source.data, "features"))
    parts = [
        [s._replace(video=_name(folder, s.video, path)) for s in read_sentences(Path(path))]
        if path
        else []
        for path in paths
    ]
    train_names, test_names = (dict.fromkeys(each.video for each in part) for part in parts)
    if both := [name for name in test_names if name in train_names]:
        raise DassError(f"{paths[1]}: {both[0]} is in the training sentences too")
    scratch, options = Scratch(), source.reading
    options = options.for_run(columns) if channels else options
    files = {n: open_features(folder.find(n), options, scratch) for n in train_names | test_names}
    notes = []
    if channels:
        files = {name: file.for_run(channels, columns) for name, file in files.items()}
    else:
        files = {name: chosen_by_user(file, options) for name, file in files.items()}
        doubtful = doubtful_columns((f for f in files.values() if f.has_names), options)
        files = {name: file.without(doubtful) for name, file in files.items()}
        notes += describe_left_out(doubtful)
    extraction = Extraction.shared_by({file.source: file.origin for file in files.values()})
    channels = channels or _common_width(list(files.values()), options)
    columns = columns or next(iter(files.values())).columns
    opened = {
        name: file.checked(each, columns, options.fill_gaps, scratch, each.frames)
        for name, file in files.items()
        for each in [_oriented(file, channels, options, list(files.values()))]
    }
    digests = {name: own.digest for name, own in opened.items()}
    check_copies(Fold(list(train_names), list(test_names)), digests, paths[1])
    durations, videos = read_durations(source.durations), []
    for path, part in zip(paths, parts, strict=True):
        timed = [
            _with_duration(each, opened[each.video], durations, options, path) for each in part
        ]
        kept, flaws = clean_spans(Path(path), timed) if path else ([], [])
        notes += flaws
        videos.append(_by_video(kept, opened))
    return Corpus(videos[0], videos[1], notes, options.fps, columns, extraction)


def _name(folder: Files, video: str, named_by: str) -> str:
    return features.video_name(folder.find(video, named_by))


def _common_width(files: Sequence[FeatureFile], options: ReadOptions) -> int:
    """Finds the number of channels: the array dimension that most files share."""
    counts = Counter(
        n for file in files for n in {f.channels for f in file.orientations(options.layout)}
    )
    (width, count), *others = counts.most_common(2)
    if others and others[0][1] == count:
        raise DassError(f"{files[0].source}: either axis could be time; {ASK_FOR_LAYOUT}")
    return width


def _oriented(
    file: FeatureFile, channels: int, options: ReadOptions, files: Sequence[FeatureFile]
) -> Features:
    """Orients a file's array. A square array gets the layout of the other files."""
    layout = options.layout
    if layout is None and file.shape == (channels, channels):
        layouts = {f.for_width(channels, None).layout for f in files if f.shape != file.shape}
        layout = layouts.pop() if len(layouts) == 1 else None
    return file.for_width(channels, layout)


def _with_duration(
    sentence: Sentence,
    own: Features,
    durations: dict[str, float],
    options: ReadOptions,
    path: object,
) -> Sentence:
    duration = sentence.duration or durations.get(sentence.video.casefold())
    if own.origin:
        duration = float(own.origin.times[-1])
    elif own.times is not None:
        duration = float(own.times[-1])
    elif not duration and options.fps:
        duration = own.frames / options.fps
    elif not duration:
        raise DassError(
            f"{path}: the length of {sentence.video} is not known; pass --durations, a table with "
            "the columns id and length, or --fps"
        )
    return sentence._replace(duration=duration)


def _by_video(sentences: Sequence[Sentence], opened: dict[str, Features]) -> list[Annotated]:
    videos: dict[str, Annotated] = {}
    for each in sentences:
        video = videos.setdefault(each.video, Annotated(each.video, opened[each.video], []))
        if clock := Clock.of(video.features, each.duration):
            video.truths.append(
                Instance(each.text, *clock.position([each.start, each.end]).tolist())
            )
    return list(videos.values())
