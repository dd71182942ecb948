"""How many frames a label file covers: by the video's features, or by what the file states."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from dass.data.annotations import on_frames
from dass.data.feature_files import FeatureFile, open_features
from dass.data.features import Scratch
from dass.data.folder import Files
from dass.data.options import INCLUSIVE, SECONDS
from dass.data.orientation import Alignment, LayoutVote, align
from dass.errors import DassError, some
from dass.report.label_files import Labels


def align_with_features(
    files: Files | None, videos: Mapping[str, tuple[Sequence[str], Labels]], notes: list[str]
) -> dict[str, tuple[FeatureFile, Alignment]]:
    """Places labels on the data set's features as training does, where there are any.

    `videos` has the names that each one's feature file may have, and its labels.
    """
    if files is None:
        return {}
    scratch, recordings, found, errors = Scratch(), {}, {}, {}
    for name, (names, (annotation, options)) in videos.items():
        try:
            if own := next(filter(None, map(files.spelling, names)), None):
                file = open_features(files.find(own), options, scratch)
                recordings[name] = align(file, annotation, options)
        except DassError as error:
            errors[name] = error
    try:
        vote = LayoutVote(list(recordings.values())) if recordings else None
        found = {name: (own.file, vote.choose(own)) for name, own in recordings.items() if vote}
    except DassError as error:
        errors |= dict.fromkeys(recordings, error)
    if errors:
        cause = next(iter(errors.values()))
        notes.append(f"The features do not give the length of {some(errors, 3)}: {cause}.")
    return found


def _in_frames(labels: Labels, time: float) -> int:
    """Converts a time in the annotation's units."""
    annotation, options = labels
    if (per_second := annotation.per_second(annotation.units or options.units, options)) is None:
        return int(time + 0.5)
    if options.fps is None:
        raise annotation.missing_rate(options)
    return int(time * options.fps / per_second + 0.5)


def stated_length(labels: Labels) -> int | None:
    """Returns the length that evenly spaced rows or a stated duration give."""
    annotation, options = labels
    if rows := annotation.sampling:
        # A clock may start long before the recording, as Unix time does.
        return _in_frames(labels, rows.end - rows.start * (2 * rows.start > rows.end))
    return round(annotation.seconds * options.fps) if annotation.seconds and options.fps else None


def last_end(labels: Labels) -> int:
    annotation, options = labels
    if not annotation.spans:
        return 0
    is_inclusive = options.units == INCLUSIVE and annotation.units != SECONDS
    end = max(span.end for span in annotation.spans) + (is_inclusive and not annotation.exact)
    return _in_frames(labels, end) + annotation.open_end


def gapless_end(labels: Labels) -> int | None:
    """Returns where the segments end, if they cover every frame until then."""
    annotation, options = labels
    if annotation.open_end or annotation.sampling:
        return None
    end, written = last_end(labels), {span.where for span in annotation.spans}
    with suppress(DassError):
        if all(span.where in written for span in on_frames(annotation, end, options, "").spans):
            return end
    return None


def frame_rate(labels: Labels, on_features: tuple[FeatureFile, Alignment] | None) -> float | None:
    """The rate of the frames that the labels were placed on, if anything gives it."""
    features = on_features[1].features if on_features else None
    if features and (origin := features.origin):
        return origin.resampled_to or origin.video_fps
    return (features and features.rate) or labels.annotation.rate(labels.options)
