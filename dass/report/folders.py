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
from dass.data.feature_files import FeatureFile
from dass.data.options import BACKGROUND, FRAMES, ReadOptions
from dass.data.orientation import Alignment, align
from dass.data.overlaps import LabelRules
from dass.data.readers.lines import loosen
from dass.data.spans import Span
from dass.errors import DassError, some
from dass.metrics.comparison import Comparison
from dass.metrics.labelling import Labelling
from dass.metrics.scores import FRAME_TOLERANCE, check_protocol
from dass.report.label_files import Entry, LabelFiles, Labels, first_success, is_ours
from dass.report.lengths import (
    align_with_features,
    frame_rate,
    gapless_end,
    last_end,
    stated_length,
)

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
    comparison: Comparison
    notes: list[str]
    # Lists the classes of the whole data set, which may mean reading all its label files.
    classes: Callable[[], list[str]] = field(compare=False)

    @property
    def scores(self) -> Any:
        return self.comparison.scores

    @property
    def truths(self) -> dict[str, list[Any]]:
        return self.comparison.truths

    @property
    def predictions(self) -> dict[str, list[Any]]:
        return self.comparison.predictions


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
    check_protocol(protocol)
    predicted_files = LabelFiles(Path(predictions), given, predicted=True)
    named = (entry.names[0] for entry in predicted_files.entries if entry.names)
    true_files = LabelFiles(Path(truth), given, named if not predicted_files.is_file else ())
    pairs, notes = _pair_up(true_files, predicted_files)
    truths = {entry: true_files.labels(entry, given) for entry in pairs}
    mapping = true_files.root / "mapping.txt"
    classes = read_mapping(mapping) if mapping.is_file() else None
    rules = LabelRules(given.among(classes.names if classes else ()))
    written = (own.annotation.spans for own in truths.values())
    known = classes.names if classes else _names(written, rules)

    videos: dict[str, _Video] = {}
    for entry, predicted in pairs.items():
        readings = predicted_files.readings(predicted, truths[entry].annotation, known)
        name = next(name for name in (*entry.names, str(entry)) if name not in videos)
        videos[name] = _agreed(
            _Video(entry.names + predicted.names, truths[entry], readings), rules
        )

    on_features = align_with_features(
        true_files.features, {n: v[:2] for n, v in videos.items()}, notes
    )
    placed, remarks = {}, defaultdict(list)
    for name, video in videos.items():
        place = functools.partial(_place, video.truth, on_features.get(name))
        placed[name] = first_success(place, video.readings)
        for remark in dict.fromkeys(placed[name].remarks):
            remarks[remark.removesuffix(".")].append(name)
    notes += [f"{remark} ({some(names, 3)})." for remark, names in remarks.items()]

    classes = _classes(classes, videos, placed, predicted_files.path, rules, notes)

    true, found = dict[str, Labelling](), dict[str, Labelling]()
    for name, own in placed.items():
        fps = frame_rate(videos[name].truth, on_features.get(name))
        sides = (true, own.truth, true_files.path), (found, own.predicted, predicted_files.path)
        for side, spans, path in sides:
            values = resolve_labels(spans, classes, path, rules)
            side[name] = Labelling(classes.names, values).at_rate(fps)
    background = [] if given.multi_label else classes.background(given.background)
    return FolderScores(Comparison(true, found, background, protocol), notes, true_files.classes)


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


def _agreed(video: _Video, rules: LabelRules) -> _Video:
    """Without --fps, a frame rate that one side states serves both. A prediction has no gaps."""
    truth = video.truth
    fps = truth.annotation.rate(truth.options) or video.readings[0].annotation.fps

    def read(labels: Labels, gaps: str) -> Labels:
        options = replace(labels.options, fps=fps, gaps=gaps, unknown=rules.options.unknown)
        return Labels(labels.annotation.at_own_rate(options), options)

    readings = [read(own, BACKGROUND) for own in video.readings]
    return _Video(video.names, read(truth, truth.options.gaps), readings)


def _place(
    truth: Labels, on_features: tuple[FeatureFile, Alignment] | None, predicted: Labels
) -> _Placed:
    annotation, options = predicted
    is_in_frames = annotation.units == FRAMES and not (annotation.count or options.label_fps)
    if on_features and is_in_frames and is_ours(annotation.path):
        # Segments that cover every frame are as good as a label for each.
        annotation = replace(annotation, count=gapless_end(predicted))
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
    may_stop = annotation.count is None and spans[-1].is_gap and not options.multi_label
    if may_stop and spans[-1].end - spans[-1].start > FRAME_TOLERANCE:
        remarks.append(_STOPS_EARLY)
    return _Placed(true, spans, remarks + [_UNEVEN] * (spans[-1].end != end))


def _lengths(truth: Labels, predicted: Labels, remarks: list[str]) -> tuple[int, int, str]:
    """Returns the frames of the truth and of the prediction, and where that number comes from."""
    true_path, path = truth.annotation.path, predicted.annotation.path
    true, own = truth.annotation.count, predicted.annotation.count
    if own is None and (end := gapless_end(predicted)):
        if is_ours(path) or (true and abs(true - end) <= FRAME_TOLERANCE):
            own = end
        elif not (true or stated_length(truth)):
            with suppress(DassError):
                on_frames(truth.annotation, end, truth.options, "")
                if last_end(truth) <= end + FRAME_TOLERANCE:
                    own = end
        remarks += [_COVERED] * bool(own and not true)
    if true and own and abs(true - own) > FRAME_TOLERANCE:
        raise DassError(f"{path}: has {own} frames, but {true_path} has {true} labels")
    if true:
        return true, own or true, f"{true_path} has {true} labels"
    if own:
        return own, own, f"{path} has {own} frames"
    for labels in (truth, predicted):
        if frames := stated_length(labels):
            return frames, frames, f"{labels.annotation.path} lasts {frames} frames"
    if not (frames := max(last_end(truth), last_end(predicted))):
        raise DassError(f"{path}: has no segments, nor has {true_path}, so the length is unknown")
    remarks.append(_NO_LENGTH)
    return frames, frames, f"the segments of {true_path} and {path} end at frame {frames}"


def _names(files: Iterable[Sequence[Span]], rules: LabelRules) -> list[str]:
    labels = {span.label for spans in files for span in rules.named(spans)}
    return sorted(filter(rules.is_class, labels))


def _classes(
    mapping: ClassNames | None,
    videos: dict[str, _Video],
    placed: dict[str, _Placed],
    source: Path,
    rules: LabelRules,
    notes: list[str],
) -> ClassNames:
    """Checks the labels against the mapping or, without one, makes classes of those that occur."""
    true = _names((own.truth for own in placed.values()), rules)
    written = _names((video.readings[0].annotation.spans for video in videos.values()), rules)
    known = mapping or ClassNames({loosen(name): name for name in true[::-1]}.values(), "the truth")
    for name, video in videos.items() if mapping else ():
        predicted = video.readings[0].annotation
        sides = (placed[name].truth, video.truth.annotation.path), (predicted.spans, predicted.path)
        for spans, path in sides:
            for span in (own for own in rules.named(spans) if rules.is_class(own.label)):
                class_of(span, known, path)
    true_written = _names((video.truth.annotation.spans for video in videos.values()), rules)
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
        name
        for name in _names((p.predicted for p in placed.values()), rules)
        if known.find(name) is None
    )
    names = [*known.names, *{loosen(n): n for n in others}.values()]
    return ClassNames(filter(rules.is_class, names), known.source)
