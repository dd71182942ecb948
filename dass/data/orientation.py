"""Places each recording's labels on its features, and decides which axis of those is time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dass.data.annotations import Annotation, Placement, on_frames
from dass.data.feature_files import FeatureFile
from dass.data.features import Features
from dass.data.options import FRAMES_FIRST, SECONDS, ReadOptions
from dass.data.readers.timeline import Timeline
from dass.data.spans import Span
from dass.errors import DassError
from dass.metrics.scores import FRAME_TOLERANCE


class Alignment(NamedTuple):
    """A video's features in one layout, with its labels placed on their frames."""

    features: Features
    spans: list[Span]
    # The length that the labels were compared with: the source video's, or the features'.
    frames: int
    notes: Sequence[str] = ()


class Recording(NamedTuple):
    file: FeatureFile
    annotation: Annotation
    # One for each layout in which the labels fit the frames.
    alignments: list[Alignment]


def align(file: FeatureFile, annotation: Annotation, options: ReadOptions) -> Recording:
    """Places the labels on the features in each layout, and keeps the layouts that fit."""
    alignments, errors, count = [], [], annotation.count
    rows, frames = (file.unplaced or file).shape[0], file.shape[0]
    if file.unplaced and count is not None and abs(count - rows) < abs(count - frames):
        # There is a label for each row that the table has, and none for its gaps.
        file = file.unplaced if abs(count - rows) <= FRAME_TOLERANCE else file
    for features in sorted(file.orientations(options.layout), key=lambda each: -each.frames):
        colon = ":" if annotation.count is not None else ""
        source = f"{file.source}{colon} has shape {file.shape}"
        try:
            if file.timeline and features.layout == FRAMES_FIRST:
                alignments.append(
                    _align_table(features, file.timeline, annotation, options, source)
                )
            else:
                alignments.append(_align_one(features, annotation, options, source))
        except DassError as error:
            errors.append(error)
            # Bad segments must not make us transpose the features.
            if not annotation.has_length:
                break
    if not alignments:
        raise errors[0]
    return Recording(file, annotation, alignments)


def _align_one(
    features: Features, annotation: Annotation, options: ReadOptions, source: str
) -> Alignment:
    """Labels count the source video's frames, unless their length fits only resampled features."""
    origin, frames = features.origin, features.frames
    if origin and origin.resampled_to:
        source += f" from a video of {origin.video_frames} frames"
        last = annotation.count or max((span.end for span in annotation.spans), default=0)
        fits = abs(last - frames) <= FRAME_TOLERANCE < abs(last - origin.video_frames)
        if fits and SECONDS not in (annotation.units, options.units):
            origin = None
    if origin is None:
        spans, notes = on_frames(annotation, frames, options, source)
        return Alignment(features, spans, frames, notes)
    placement = on_frames(annotation, origin.video_frames, options, source, origin.times)
    return _at_frames(features, origin.picked, placement, origin.video_frames, annotation)


def _at_frames(
    features: Features,
    picked: NDArray[np.int64],
    placement: Placement,
    frames: int,
    annotation: Annotation,
) -> Alignment:
    """For features that are of only the `picked` frames of those that the labels count."""
    spans, notes = [], list(placement.notes)
    for span in placement.spans:
        start, end = picked.searchsorted([span.start, span.end]).tolist()
        spans += [span._replace(start=start, end=end)] if start < end else []
    labelled = {span.where for span in annotation.spans}
    if lost := len({s.where for s in placement.spans} & labelled - {s.where for s in spans}):
        notes.append(f"{annotation.path}: {lost} segments hold no frame that has features.")
    return Alignment(features, spans, frames, notes)


def _align_table(
    features: Features,
    timeline: Timeline,
    annotation: Annotation,
    options: ReadOptions,
    source: str,
) -> Alignment:
    """Labels use the table's own frame numbers or clock, unless they only fit its rows."""
    frames, times, notes = features.frames, timeline.times, list[str]()
    last = annotation.count or max((span.end for span in annotation.spans), default=0)
    if timeline.rate:
        options = replace(options, fps=timeline.rate)
    if annotation.count is None and (annotation.units or options.units) == SECONDS:
        start = 0.0 if times is None else float(times[0])
        if start and last > start:
            annotation, notes = _from_time(annotation, start)
    elif not options.label_fps and (timeline.first or timeline.step > 1):
        picked = timeline.first + timeline.step * np.arange(frames)
        fits_rows = last <= frames + FRAME_TOLERANCE and (
            timeline.step > 1 or last <= timeline.first or annotation.count is not None
        )
        if not fits_rows:
            total = int(picked[-1]) + timeline.step
            if annotation.count is not None and picked[-1] < annotation.count < total:
                total = annotation.count
            placement = on_frames(annotation, total, options, f"{source}, up to frame {total}")
            return _at_frames(features, picked, placement, total, annotation)
    relative = None if times is None else times - times[0]
    spans, more = on_frames(annotation, frames, options, source, relative)
    return Alignment(features, spans, frames, [*notes, *more])


def _from_time(annotation: Annotation, start: float) -> tuple[Annotation, list[str]]:
    """Counts the labels' times from `start`, where the table's first row is."""
    spans = [
        span._replace(start=max(0, span.start - start), end=span.end - start)
        for span in annotation.spans
        if span.end > start
    ]
    notes = []
    if lost := len(annotation.spans) - len(spans):
        notes.append(f"{annotation.path}: {lost} segments end before the features' clock starts.")
    if abs(start) >= 1:
        notes.append(
            "Some tables' clocks do not start at 0, and the labels' times are read on those "
            "clocks. If labels count from the first row, ignore the clock with --drop-column."
        )
    seconds = annotation.seconds and annotation.seconds - start
    if sampling := annotation.sampling:
        sampling = sampling._replace(start=max(0, sampling.start - start), end=sampling.end - start)
    return replace(annotation, spans=spans, seconds=seconds, sampling=sampling), notes


class LayoutVote:
    """The number of channels and the columns that most recordings have, and the layouts seen."""

    def __init__(self, recordings: Sequence[Recording]) -> None:
        certain = [r.alignments[0].features for r in recordings if len(r.alignments) == 1]
        if not certain:
            # Every file fits both ways. The channel axis has the same size in all of them.
            ways = [
                {(x.features.layout, x.features.channels) for x in r.alignments} for r in recordings
            ]
            if len(common := set.intersection(*ways)) != 1:
                raise recordings[0].file.layout_error()
            certain = [
                x.features
                for x in recordings[0].alignments
                if (x.features.layout, x.features.channels) in common
            ]
        self.channels = Counter(features.channels for features in certain).most_common(1)[0][0]
        self.layouts = {features.layout for features in certain}
        named = (r.file.columns for r in recordings if r.file.columns)
        lists = Counter(tuple(columns) for columns in named if len(columns) == self.channels)
        self.columns = list(lists.most_common(1)[0][0]) if lists else None

    def choose(self, recording: Recording) -> Alignment:
        """Picks the layout with the usual number of channels. A square file takes the others'."""
        file = recording.file
        fitting = [x for x in recording.alignments if x.features.channels == self.channels]
        if not fitting:
            raise DassError(
                f"{file.source}: has shape {file.shape}, but the other videos have "
                f"{self.channels} channels"
            )
        if len(fitting) > 1:
            fitting = [x for x in fitting if x.features.layout in self.layouts]
        if len(fitting) > 1 and self.channels > 1:
            raise DassError(
                f"{file.source}: either axis of {file.shape} could be time, and the other files "
                "use both layouts; save them all in one layout"
            )
        return fitting[0]
