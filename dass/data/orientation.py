"""Places each recording's labels on its features, and decides which axis of those is time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dass.data.annotations import Annotation, Placement, on_frames
from dass.data.feature_files import FeatureFile
from dass.data.features import Features
from dass.data.options import FRAMES_FIRST, SECONDS, ReadOptions
from dass.data.readers.clocks import DAY, unix_unit
from dass.data.readers.timeline import Timeline
from dass.data.spans import Span
from dass.errors import DassError
from dass.metrics.scores import FRAME_TOLERANCE

# A clock that starts after this many seconds may give the time of day.
_LATE = 3600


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
    rows, frames = (file.unplaced or file).shape[0], file.shape[0]
    annotation = _by_row(annotation, file, rows, options.fill_gaps)
    alignments, errors, count = [], [], annotation.count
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


def _by_row(annotation: Annotation, file: FeatureFile, rows: int, fill_gaps: bool) -> Annotation:
    """Pairs labels with as many rows of features, if their own index or clock cannot place them."""
    own, sampling, line = annotation.unplaced, annotation.sampling, file.timeline
    if not (own and sampling and own.count in (rows, rows if file.has_names else file.shape[1])):
        return annotation
    fits_clock = (
        annotation.units == SECONDS and line and line.rate and sampling.step * line.rate < 100
    )
    return annotation if fits_clock or (file.unplaced and fill_gaps) else own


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
    if times is not None and timeline.unit < 1 and annotation.count is None:
        annotation = _in_clock_units(annotation, timeline.unit, times, frames)
    if annotation.count is None and (annotation.units or options.units) == SECONDS:
        if times is not None and times[0]:
            annotation, notes = _on_clock(annotation, float(times[0]), float(times[-1]), source)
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


def _in_clock_units(
    annotation: Annotation, unit: float, times: NDArray[np.float64], frames: int
) -> Annotation:
    """Gives labels the unit of the table's clock, if they are far too late for any other."""
    last = max((span.end for span in annotation.spans), default=0)
    limit = {SECONDS: times[-1], None: frames}.get(annotation.units, np.inf)
    if last <= 50 * limit or not times[0] < last * unit <= times[-1] + 1:
        return annotation
    return annotation.in_seconds(unit)


def _on_clock(
    annotation: Annotation, start: float, end: float, source: str
) -> tuple[Annotation, list[str]]:
    """Counts the labels' times from the first row of a table that lasts from `start` to `end`."""
    first = min((span.start for span in annotation.spans), default=0)
    last, length = max((span.end for span in annotation.spans), default=0), end - start
    if last <= start and (last <= length + min(length + 1, _LATE) or start < _LATE):
        return annotation, []
    notes = []
    # A time of day meets a date, or another time of day after midnight, on the table's own day.
    has_one_day = length < DAY and min(last, start) <= DAY + 1
    has_date = unix_unit(max(last, start)) == 1
    has_one_day &= has_date or start < DAY < end
    lead = (DAY - length) / 2

    def shifted(time: float) -> float:
        return (time - start + lead) % DAY - lead if has_one_day else time - start

    spans = [
        span._replace(start=max(0, shifted(span.start)), end=shifted(span.end))
        for span in annotation.spans
        if shifted(span.end) > 0
    ]
    if start > _LATE and not any(span.start < length for span in spans):
        raise DassError(
            f"{annotation.path}: its times, {_shown(first)} to {_shown(last)}, are not on the "
            f"clock of {source.partition(' has shape')[0]}, which runs from {_shown(start)} to "
            f"{_shown(end)}; give both the same date and time zone, or count from the first row"
        )
    if lost := len(annotation.spans) - len(spans):
        notes.append(f"{annotation.path}: {lost} segments end before the features' clock starts.")
    if has_one_day and has_date:
        notes.append("Times of day that are matched with Unix times or dates are taken for UTC.")
    if abs(start) >= 1:
        notes.append(
            "Some tables' clocks do not start at 0, and the labels' times are read on those "
            "clocks. If labels count from the first row, ignore the clock with --drop-column."
        )
    seconds = annotation.seconds and annotation.seconds - start
    if sampling := annotation.sampling:
        ends = max(shifted(sampling.end), *(span.end for span in spans), 0)
        sampling = sampling._replace(start=max(0, shifted(sampling.start)), end=ends)
    return replace(annotation, spans=spans, seconds=seconds, sampling=sampling), notes


def _shown(seconds: float) -> str:
    if unix_unit(seconds) == 1:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
    return f"{seconds:.12g} s"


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
