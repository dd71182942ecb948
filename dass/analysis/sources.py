"""Every recording's labels, from label files or from a run's predictions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dass.data import features, limits, video_files
from dass.data.annotations import on_frames
from dass.data.classes import ClassNames, classes_of, read_mapping, resolve_labels
from dass.data.options import SECONDS, ReadOptions
from dass.data.overlaps import LabelRules
from dass.data.readers.registry import LABEL_READERS
from dass.data.spans import Span
from dass.data.splits import bare_name
from dass.data.videos import SeenFrames
from dass.errors import DassError
from dass.metrics.labelling import Labelling
from dass.report.label_files import Entry, LabelFiles, Labels, is_ours, subfolder
from dass.report.lengths import (
    align_with_features,
    frame_rate,
    gapless_end,
    last_end,
    stated_length,
)

if TYPE_CHECKING:
    from dass.inference.predictor import Predictor

# Times that come without a frame rate are kept to the millisecond, or to this many steps.
_FINEST_RATE, _MOST_STEPS = 1000, 2**21


@dataclass
class Source:
    """One rater's or model's labels, by video."""

    name: str
    videos: dict[str, Labelling]
    classes: list[str]  # without background
    # The videos whose length is not known, and which end with their last label.
    open_ended: set[str] = field(default_factory=set)
    # For a model, the videos that it has learned from.
    learned: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def rename(self, names: dict[str, str]) -> None:
        self.videos = {names[video]: labels for video, labels in self.videos.items()}
        self.open_ended, self.learned = (
            {names[v] for v in own} for own in (self.open_ended, self.learned)
        )


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file()


def read_source(name: str, path: Path, options: ReadOptions) -> Source:
    """Reads a label file, a folder of them or a data set. Without --prefer, labels may overlap."""
    options = replace(options, multi_label=not options.prefer)
    files, notes = LabelFiles(path, options), list[str]()
    mapping = read_mapping(own) if (own := files.root / "mapping.txt").is_file() else None
    rules = LabelRules(options := options.among(mapping.names if mapping else ()))
    videos = {}
    for video, entry in _entries(files, notes).items():
        annotation, own_options = files.readings(entry, None, ())[0]
        videos[video] = (
            entry.names,
            Labels(annotation, replace(own_options, unknown=options.unknown)),
        )
    on_features = align_with_features(files.features, videos, notes)
    placed, rates, source = {}, {}, Source(name, {}, [], notes=notes)
    for video, (_, labels) in videos.items():
        notes += labels.annotation.notes
        if found := on_features.get(video):
            placed[video], rates[video] = found[1].spans, frame_rate(labels, found)
            notes += found[1].notes
        else:
            placed[video], rates[video] = _placed_alone(video, labels, source)
    named = [(own.annotation.path, rules.named(placed[v])) for v, (_, own) in videos.items()]
    known = mapping or ClassNames([], "")
    new = [own for own in classes_of(named, "").names if known.find(own) is None]
    classes = ClassNames(filter(rules.is_class, [*known.names, *new]), str(path))
    source.classes = list(
        filter(LabelRules(replace(options, multi_label=True)).is_class, classes.names)
    )
    for video, spans in placed.items():
        values = resolve_labels(spans, classes, videos[video][1].annotation.path, rules)
        times = on_features[video][1].features.times if video in on_features else None
        times = None if times is None else times[: len(values) + 1]
        source.videos[video] = Labelling(classes.names, values, times).at_rate(rates[video])
    return source


def _entries(files: LabelFiles, notes: list[str]) -> dict[str, Entry]:
    """Each video's labels, under the name that its features have, if there are any."""
    wholes = {entry.key for entry in files.entries if entry.key == entry.part_of}
    entries: dict[str, Entry] = {}
    for entry in files.entries:
        if entry.path in files.doubts:
            # Leaving a label file out would leave a recording out of the table.
            if files.is_file or (
                entry.path.suffix.lower() in LABEL_READERS
                and entry.path.name.lower() != "mapping.txt"
            ):
                raise DassError(files.doubts[entry.path])
            notes.append(f"Skipped {files.doubts[entry.path]}.")
            continue
        spelled = map(files.features.spelling, entry.names) if files.features else ()
        video = next(filter(None, spelled), None)
        if video is None and entry.part_of in wholes and entry.key != entry.part_of:
            continue
        video = video or features.video_name(Path(f"{bare_name(entry.names[0])}.csv"))
        if (first := entries.setdefault(video, entry)) != entry:
            raise DassError(f"{entry.path}: {video} is labelled twice, also in {first.path.name}")
    if not entries:
        raise DassError(f"{files.path}: holds no label files")
    return entries


def _placed_alone(video: str, labels: Labels, source: Source) -> tuple[list[Span], float | None]:
    """Places labels on frames without any features. Also returns the frames' rate."""
    annotation, options = labels
    rate = options.fps or annotation.fps or options.label_fps
    if (annotation.units or options.units) == SECONDS and not annotation.sampling:
        longest = max([annotation.seconds or 1, *(span.end for span in annotation.spans)])
        rate = min(_FINEST_RATE, 10 ** math.floor(math.log10(_MOST_STEPS / longest)))
    labels = Labels(annotation, replace(options, fps=rate))
    frames = annotation.count or stated_length(labels)
    if not frames:
        frames = max(1, last_end(labels))
        source.open_ended |= set() if gapless_end(labels) and is_ours(annotation.path) else {video}
    limits.check_extent((frames, 1), annotation.path)
    spans, notes = on_frames(
        annotation, frames, labels.options, f"{annotation.path} has {frames} frames"
    )
    source.notes += notes
    return spans, rate


def predictions(
    predictor: "Predictor", path: Path, every_class: bool = False, **options: Any
) -> Iterator[tuple[str, Labelling, bool]]:
    """Labels a feature file or video, a folder of them, or a data set's features.

    Yields each one's name, its labels, and whether the run has learned from it.
    """
    from dass.inference.files import find_inputs

    record, fps = predictor.record, options.pop("fps", None)
    path = (path.is_dir() and subfolder(path, "features")) or path
    seen = record.seen()
    frames = SeenFrames({digest: name for own in seen for name, digest in own.features.items()})
    names = {name for own in seen for name in own.labels}
    if video_files.names_videos(path, (".npy",) if record.extraction else features.SUFFIXES):
        from dass.video import VideoPredictor

        reader = VideoPredictor(predictor)
        opened = (
            (n, reader.features(own, fps=fps)) for n, own in video_files.find_videos([path]).items()
        )
    else:
        inputs = find_inputs(path).items()
        opened = ((n, predictor.open(own, with_digest=True, **options)) for n, own in inputs)
    for name, own in opened:
        is_learned = name in names or frames.name_of(own.digest) is not None
        yield name, predictor.labels(own, fps=fps, every_class=every_class), is_learned
