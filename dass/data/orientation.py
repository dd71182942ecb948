"""Decides which axis of each feature file is time, from its labels and from the other files."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dass.data.annotations import Annotation, Span, on_frames
from dass.data.features import FeatureFile, Features
from dass.data.options import SECONDS, ReadOptions
from dass.errors import DassError
from dass.metrics.scores import FRAME_TOLERANCE


class Alignment(NamedTuple):
    """A video's features in one layout, with its labels placed on their frames."""

    features: Features
    spans: list[Span]
    # The length that the labels were compared with: the source video's, or the features'.
    frames: int


@dataclass(frozen=True)
class Recording:
    file: FeatureFile
    annotation: Annotation
    # One for each layout in which the labels fit the frames.
    alignments: list[Alignment]


def align(file: FeatureFile, annotation: Annotation, options: ReadOptions) -> Recording:
    """Places the labels on the features in each layout, and keeps the layouts that fit."""
    alignments, errors = [], []
    for features in sorted(file.orientations(options.layout), key=lambda each: -each.frames):
        colon = ":" if annotation.count is not None else ""
        source = f"{file.source}{colon} has shape {file.shape}"
        try:
            alignments.append(_align_one(features, annotation, options, source))
        except DassError as error:
            errors.append(error)
            # Bad segments must not make us transpose the features.
            if annotation.count is None:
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
        return Alignment(features, on_frames(annotation, frames, options, source).spans, frames)
    spans = []
    for span in on_frames(annotation, origin.video_frames, options, source, origin.times).spans:
        start, end = origin.picked.searchsorted([span.start, span.end]).tolist()
        spans += [span._replace(start=start, end=end)] if start < end else []
    return Alignment(features, spans, origin.video_frames)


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
