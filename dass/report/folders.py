"""Scores prediction files against true labels, in any format that training reads."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from dass.data import limits
from dass.data.annotations import on_frames
from dass.data.classes import ClassNames, class_of, read_mapping, resolve_labels
from dass.data.feature_files import FeatureFile, open_features
from dass.data.features import Scratch
from dass.data.folder import Files
from dass.data.options import FRAMES, INCLUSIVE, SECONDS, ReadOptions
from dass.data.orientation import Alignment, LayoutVote, align
from dass.data.readers.lines import loosen
from dass.data.spans import Span
from dass.errors import DassError, some
from dass.metrics.scores import FRAME_TOLERANCE, Scores, evaluate
from dass.report.label_files import Entry, LabelFiles, Labels, first_success, is_ours

# Remarks, each of which is followed by the videos that it concerns.
_UNEVEN = (
    f"Predictions differ in length from their truth by at most {FRAME_TOLERANCE} frames; missing "
    "frames count as wrong"
)
_COVERED = "The truth gives no length, so a video ends where its gapless predicted segments end"
_NO_LENGTH = (
    "No file gives the length, so a video ends with its last true or predicted segment, and any "
    "background after that is not counted in accuracy"
)
_STOPS_EARLY = "The predicted segments stop before the video ends, and the rest is background"
_RESAMPLED = "As in dass eval, the frames that are scored are those of the resampled features"


@dataclass(frozen=True)
class FolderScores:
    scores: Scores
    truths: dict[str, list[str]]
    predictions: dict[str, list[str]]
    notes: list[str]
    # Lists the classes of the whole data set, which may mean reading all its label files.
    classes: Callable[[], list[str]] = field(compare=False)


class _Video(NamedTuple):
    names: tuple[str, ...]
    truth: Labels
    # The ways to read its prediction, the likeliest first.
    readings: list[Labels]


class _Placed(NamedTuple):
    """A video's true and predicted labels on the same frames."""

    truth: list[Span]
    predicted: list[Span]
    remarks: list[str]


def score_folders(
    truth: Path, predictions: Path, *, protocol: str = "mstcn", **options: Any
) -> FolderScores:
    """Scores every predicted video. The truth may have others, such as training videos.

    Args:
        truth: A label file, a folder of them, or a data set.
        predictions: A prediction file, a folder of them, or a run.
        protocol: "mstcn" or "legacy", for where the last segment ends.
        **options: Fields of `ReadOptions`, such as `fps` and `background`.
    """
    given = ReadOptions(**options)
    predicted_files = LabelFiles(Path(predictions), given, predicted=True)
    named = (entry.names[0] for entry in predicted_files.entries if entry.names)
    true_files = LabelFiles(Path(truth), given, named if not predicted_files.is_file else ())
    pairs, notes = _pair_up(true_files, predicted_files)
    truths = {entry: true_files.labels(entry, given) for entry in pairs}
    mapping = true_files.root / "mapping.txt"
    classes = read_mapping(mapping) if mapping.is_file() else None
    known = classes.names if classes else _names(t.annotation.spans for t in truths.values())

    videos: dict[str, _Video] = {}
    for entry, predicted in pairs.items():
        readings = predicted_files.readings(predicted, truths[entry].annotation, known)
        name = next(name for name in (*entry.names, str(entry)) if name not in videos)
        videos[name] = _at_one_rate(_Video(entry.names + predicted.names, truths[entry], readings))

    on_features = _align_with_features(true_files.features, videos, notes)
    placed, remarks = {}, defaultdict(list)
    for name, video in videos.items():
        place = functools.partial(_place, video.truth, on_features.get(name))
        placed[name] = first_success(place, video.readings)
        for remark in dict.fromkeys(placed[name].remarks):
            remarks[remark.removesuffix(".")].append(name)
    notes += [f"{remark} ({some(names, 3)})." for remark, names in remarks.items()]

    classes = _classes(classes, videos, placed, predicted_files.path, notes)

    def labels(spans: list[Span], path: Path) -> list[str]:
        return [classes.names[index] for index in resolve_labels(spans, classes, path).tolist()]

    true = {name: labels(own.truth, true_files.path) for name, own in placed.items()}
    found = {name: labels(own.predicted, predicted_files.path) for name, own in placed.items()}
    background = classes.background(given.background)
    scores = evaluate(true.values(), found.values(), background=background, protocol=protocol)
    return FolderScores(scores, true, found, notes, true_files.classes)


def _pair_up(truth: LabelFiles, predictions: LabelFiles) -> tuple[dict[Entry, Entry], list[str]]:
    """Returns the prediction of each true video that has one, and notes on what is left over."""
    pairs: dict[Entry, Entry] = {}
    for entry in predictions.entries:
        is_pair = truth.is_one_video and predictions.is_one_video
        if (true := truth.entries[0] if is_pair else truth.find(entry.names)) is None:
            if predictions.is_file and entry.path in predictions.doubts:
                raise DassError(predictions.doubts[entry.path])
            if not (entry.path in predictions.doubts or entry.part_of or truth.is_one_video):
                video = f"the video {entry.key}" if entry.key else "this video"
                raise DassError(
                    f"{entry.path}: {truth.path} has no labels for {video}{truth.doubt()}"
                )
        elif (first := pairs.setdefault(true, entry)) != entry:
            raise DassError(f"{entry.path}: {first.path.name} is a file for the same video")
    if not pairs:
        raise DassError(
            f"{predictions.path}: has no prediction for a video of {truth.path}"
            + (truth.doubt() if truth.is_file else predictions.doubt())
        )
    notes = []
    for files, used, summary in (
        (truth, set(pairs), "Predictions cover {} of the {} labelled videos."),
        (predictions, set(pairs.values()), "The truth covers {} of the {} predicted videos."),
    ):
        skipped = [e.path for e in files.entries if e not in used and e.path in files.doubts]
        # A recording in several files has an entry for the whole, and one for each part.
        met = {entry.part_of for entry in used} - {""}
        left = [entry for entry in files.entries if entry not in used and entry.part_of not in met]
        if len(used) < (count := len(used) + len(left) - len(skipped)):
            notes.append(summary.format(len(used), count))
        if odd := [path.name for path in skipped[3:]]:
            notes.append(f"Skipped in {files.path}, as they are not labels: {some(odd)}.")
        notes += [f"Skipped {files.doubts[path]}." for path in skipped[:3]]
    return pairs, notes


def _at_one_rate(video: _Video) -> _Video:
    """Without --fps, a frame rate that one side states serves both."""
    truth = video.truth
    fps = truth.annotation.rate(truth.options) or video.readings[0].annotation.fps
    truth, *readings = (
        Labels(annotation.at_own_rate(replace(options, fps=fps)), replace(options, fps=fps))
        for annotation, options in (truth, *video.readings)
    )
    return _Video(video.names, truth, readings)


def _align_with_features(
    files: Files | None, videos: dict[str, _Video], notes: list[str]
) -> dict[str, tuple[FeatureFile, Alignment]]:
    """Places the truth on the data set's features as training does, where there are any."""
    if files is None:
        return {}
    scratch, recordings, found, errors = Scratch(), {}, {}, {}
    for name, (names, (annotation, options), _) in videos.items():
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


def _place(
    truth: Labels, on_features: tuple[FeatureFile, Alignment] | None, predicted: Labels
) -> _Placed:
    annotation, options = predicted
    is_in_frames = annotation.units == FRAMES and not (annotation.count or options.label_fps)
    if on_features and is_in_frames and is_ours(annotation.path):
        # Segments that cover every frame are as good as a label for each.
        annotation = replace(annotation, count=_gapless_end(predicted))
    remarks = [*truth.annotation.notes, *annotation.notes]
    if on_features:
        file, alignment = on_features
        layout = alignment.features.layout
        (own,) = align(file, annotation, replace(options, layout=layout)).alignments
        true, spans = alignment.spans, own.spans
        remarks += [*alignment.notes, *own.notes]
        remarks += [_RESAMPLED] * bool(file.origin and file.origin.resampled_to)
    else:
        true_frames, frames, source = _lengths(truth, predicted, remarks)
        limits.check_extent((max(true_frames, frames), 1), source)
        true, true_notes = on_frames(truth.annotation, true_frames, truth.options, source)
        spans, own_notes = on_frames(annotation, frames, options, source)
        remarks += true_notes + own_notes
    end = true[-1].end
    if on_features or truth.annotation.sampling:
        # Training, too, cuts the frames to the labels' length.
        spans = [span._replace(end=min(span.end, end)) for span in spans if span.start < end]
    if abs(spans[-1].end - end) > FRAME_TOLERANCE:
        raise DassError(
            f"{annotation.path}: has {spans[-1].end} frames, but {truth.annotation.path} has {end}"
        )
    is_gap = spans[-1].where not in {span.where for span in annotation.spans}
    if annotation.count is None and is_gap and spans[-1].end - spans[-1].start > FRAME_TOLERANCE:
        remarks.append(_STOPS_EARLY)
    return _Placed(true, spans, remarks + [_UNEVEN] * (spans[-1].end != end))


def _lengths(truth: Labels, predicted: Labels, remarks: list[str]) -> tuple[int, int, str]:
    """Returns the frames of the truth and of the prediction, and where that number comes from."""
    true_path, path = truth.annotation.path, predicted.annotation.path
    true, own = truth.annotation.count, predicted.annotation.count
    if own is None and (end := _gapless_end(predicted)):
        if is_ours(path) or (true and abs(true - end) <= FRAME_TOLERANCE):
            own = end
        elif not (true or _stated_length(truth)):
            with suppress(DassError):
                on_frames(truth.annotation, end, truth.options, "")
                if _last_end(truth) <= end + FRAME_TOLERANCE:
                    own = end
        remarks += [_COVERED] * bool(own and not true)
    if true and own and abs(true - own) > FRAME_TOLERANCE:
        raise DassError(f"{path}: has {own} frames, but {true_path} has {true} labels")
    if true:
        return true, own or true, f"{true_path} has {true} labels"
    if own:
        return own, own, f"{path} has {own} frames"
    for labels in (truth, predicted):
        if frames := _stated_length(labels):
            return frames, frames, f"{labels.annotation.path} lasts {frames} frames"
    if not (frames := max(_last_end(truth), _last_end(predicted))):
        raise DassError(f"{path}: has no segments, nor has {true_path}, so the length is unknown")
    remarks.append(_NO_LENGTH)
    return frames, frames, f"the segments of {true_path} and {path} end at frame {frames}"


def _in_frames(labels: Labels, time: float) -> int:
    """Converts a time in the annotation's units."""
    annotation, options = labels
    if (per_second := annotation.per_second(annotation.units or options.units, options)) is None:
        return int(time + 0.5)
    if options.fps is None:
        raise annotation.missing_rate(options)
    return int(time * options.fps / per_second + 0.5)


def _stated_length(labels: Labels) -> int | None:
    """Returns the length that evenly spaced rows or a stated duration give."""
    annotation, options = labels
    if rows := annotation.sampling:
        # A clock may start long before the recording, as Unix time does.
        return _in_frames(labels, rows.end - rows.start * (2 * rows.start > rows.end))
    return round(annotation.seconds * options.fps) if annotation.seconds and options.fps else None


def _last_end(labels: Labels) -> int:
    annotation, options = labels
    if not annotation.spans:
        return 0
    is_inclusive = options.units == INCLUSIVE and annotation.units != SECONDS
    end = max(span.end for span in annotation.spans) + (is_inclusive and not annotation.exact)
    return _in_frames(labels, end) + annotation.open_end


def _gapless_end(labels: Labels) -> int | None:
    """Returns where the segments end, if they cover every frame until then."""
    annotation, options = labels
    if annotation.open_end or annotation.sampling:
        return None
    end, written = _last_end(labels), {span.where for span in annotation.spans}
    with suppress(DassError):
        if all(span.where in written for span in on_frames(annotation, end, options, "").spans):
            return end
    return None


def _names(files: Iterable[Sequence[Span]]) -> list[str]:
    return sorted({span.label for spans in files for span in spans})


def _classes(
    mapping: ClassNames | None,
    videos: dict[str, _Video],
    placed: dict[str, _Placed],
    source: Path,
    notes: list[str],
) -> ClassNames:
    """Checks the labels against the mapping or, without one, makes classes of those that occur."""
    true = _names(own.truth for own in placed.values())
    written = _names(video.readings[0].annotation.spans for video in videos.values())
    known = mapping or ClassNames({loosen(name): name for name in true[::-1]}.values(), "the truth")
    for name, video in videos.items() if mapping else ():
        predicted = video.readings[0].annotation
        for span in placed[name].truth:
            class_of(span, known, video.truth.annotation.path)
        for span in predicted.spans:
            class_of(span, known, predicted.path)
    true_written = _names(video.truth.annotation.spans for video in videos.values())
    numbered = {all(map(str.isdigit, names)) for names in (true_written, written) if names}
    if len(numbered) > 1 and not mapping:
        raise DassError(
            f"{source}: either the predictions or the true labels use class numbers, while the "
            "others use class names"
        )
    if unknown := [name for name in written if known.find(name) is None]:
        notes.append(
            f"These predicted classes are in none of the true labels: {', '.join(unknown)}."
        )
    # The gaps between predicted segments are background, also where the truth has none.
    others = (
        name for name in _names(p.predicted for p in placed.values()) if known.find(name) is None
    )
    return ClassNames([*known.names, *{loosen(n): n for n in others}.values()], known.source)
