"""Scores a run on a split's test videos, by frame-mAP and video-mAP in percent."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dass.data.classes import ClassNames
from dass.errors import DassError, check_choice
from dass.metrics.spans import average_precision
from dass.progress import Monitor
from dass.runs.record import was_seen
from dass.tubes.boxes import Detections, Floats, Tube, as_annotated, box_iou, tube_iou
from dass.tubes.config import ANNOTATED, FRAMES, Source
from dass.tubes.corpus import Corpus, read_corpus
from dass.tubes.detection import MIN_SCORE
from dass.tubes.finder import Finder, load

FRAME_THRESHOLD = 0.5
VIDEO_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.5, 0.75)
LABELLED, LINKED = "labelled", "linked"


class Boxes(NamedTuple):
    """The boxes of one class in one video."""

    frames: NDArray[np.int64]
    boxes: Floats
    scores: Floats


def boxes_of_tubes(tubes: Iterable[Tube]) -> dict[str, Boxes]:
    parts = defaultdict(list)
    for tube in tubes:
        parts[tube.label].append((np.arange(tube.start, tube.end), tube.boxes, tube.scores))
    return {
        label: Boxes(*map(np.concatenate, zip(*own, strict=True))) for label, own in parts.items()
    }


def boxes_of_frames(frames: Sequence[Detections], classes: Sequence[str]) -> dict[str, Boxes]:
    """Groups detections by class. A box counts for each class with a score above `MIN_SCORE`."""
    numbers = np.arange(len(frames)).repeat([len(own.boxes) for own in frames])
    boxes = np.concatenate([own.boxes for own in frames])
    scores = np.concatenate([own.scores for own in frames]).T
    return {
        label: Boxes(numbers[kept], boxes[kept], own[kept])
        for label, own, kept in zip(classes, scores, scores > MIN_SCORE, strict=True)
    }


class MeanAP:
    """Accumulates the true and false positives of each class, one video at a time."""

    def __init__(self) -> None:
        self.truths: dict[str, int] = defaultdict(int)
        self.found: dict[str, list[tuple[Floats, NDArray[np.bool_]]]] = defaultdict(list)

    def add_frames(
        self, found: dict[str, Boxes], truths: Sequence[Tube], annotated_only: bool
    ) -> None:
        """Matches each box to the true box that it overlaps most, unless a better box took it."""
        truths = as_annotated(truths) if annotated_only else truths
        true = boxes_of_tubes(truths)
        annotated = [frame for tube in truths for frame in range(tube.start, tube.end)]
        for label, own in true.items():
            self.truths[label] += len(own.frames)
        for label, own in found.items():
            order = np.argsort(-own.scores, kind="stable")
            order = order[np.isin(own.frames[order], annotated)] if annotated_only else order
            ranked = Boxes(own.frames[order], own.boxes[order], own.scores[order])
            hits = _hits(ranked, true[label]) if label in true else np.zeros(len(order), bool)
            self.found[label].append((ranked.scores, hits))

    def add_tubes(self, found: Sequence[Tube], truths: Sequence[Tube], threshold: float) -> None:
        """Matches each tube, best first, to the unmatched true tube that it overlaps most."""
        free = defaultdict(list)
        for tube in truths:
            self.truths[tube.label] += 1
            free[tube.label].append(tube)
        for tube in sorted(found, key=lambda tube: -tube.score):
            overlaps = [tube_iou(tube, truth) for truth in free[tube.label]]
            if is_hit := max(overlaps, default=0) >= threshold:
                del free[tube.label][int(np.argmax(overlaps))]
            self.found[tube.label].append((np.array([tube.score]), np.array([is_hit])))

    def precisions(self) -> dict[str, float]:
        precisions = dict.fromkeys(sorted(self.truths), 0.0)
        for label in precisions.keys() & self.found.keys():
            scores, hits = map(np.concatenate, zip(*self.found[label], strict=True))
            ranked = hits[np.argsort(-scores, kind="stable")]
            precisions[label] = 100 * average_precision(ranked, self.truths[label])
        return precisions

    def mean(self) -> float:
        return float(np.mean(list(self.precisions().values())))


def _hits(ranked: Boxes, true: Boxes) -> NDArray[np.bool_]:
    order = true.frames.argsort(kind="stable")
    first, last = (
        true.frames[order].searchsorted(ranked.frames, side) for side in ("left", "right")
    )
    # A column for each true box in the frame.
    places = first[:, None] + np.arange((last - first).max(initial=1))
    candidates = order[places.clip(max=len(order) - 1)]
    overlaps = box_iou(ranked.boxes[:, None], true.boxes[candidates]) * (places < last[:, None])
    is_best = overlaps >= overlaps.max(1, keepdims=True).clip(FRAME_THRESHOLD)
    hits, is_used = np.zeros(len(places), bool), np.zeros(len(order), bool)
    # Two true boxes can be the same, and then a box may hit either.
    for box, column in zip(*is_best.nonzero(), strict=True):
        if not hits[box] and not is_used[truth := candidates[box, column]]:
            hits[box] = is_used[truth] = True
    return hits


@dataclass(frozen=True)
class Evaluation:
    """A run's scores on test videos, in percent.

    Attributes:
        frame_map: The frame-mAP at an IoU of 0.5.
        frame_ap: The frame-AP of each class.
        video_map: The video-mAP by method and then by IoU threshold, such as "0.5". The methods are
            "labelled" (tracks labelled by DASS) and "linked" (YOWO's linking alone).
        frames: Which frames the frame-mAP covers: "all" or "annotated".
        bank: Whether the long-term feature bank was used.
        test_videos: The names of the videos.
        notes: Remarks on the data and the run.
        folds: How the splits were made: "supplied", "by video" or "by subject".
    """

    frame_map: float
    frame_ap: dict[str, float]
    video_map: dict[str, dict[str, float]]
    frames: str
    bank: bool
    test_videos: list[str]
    notes: list[str]
    folds: str

    def as_json(self) -> dict[str, Any]:
        """Returns the fields as a dictionary that `json.dump` accepts."""
        return asdict(self)


def evaluate_run(
    run: Path | str,
    *,
    bank: bool = False,
    frames: str | None = None,
    device: str | torch.device | None = None,
    monitor: Monitor | None = None,
    **source: Any,
) -> Evaluation:
    """Scores a run on test videos. A video that it was trained on raises a DassError.

    Args:
        run: The run folder.
        bank: Use the long-term feature bank.
        frames: Score "all" frames, or only the "annotated" ones. The default is the run's setting.
        device: The torch device. The default is a GPU if there is one.
        monitor: Receives progress.
        **source: Fields of `Source`. Those left out are the run's own, unless `data` is given.

    Returns:
        The frame-mAP and video-mAP.
    """
    finder = load(run, device)
    check_choice("frames", frames := frames or finder.record.config.frames, FRAMES)
    given = {name: value for name, value in source.items() if value is not None}
    own = replace(finder.record.grouped_as_begun(finder.record.source), **given)
    trained = finder.record.videos_of(own)
    if "data" in given:
        own, trained = Source(**given), []
    corpus = read_corpus(own, test_only=True, trained=trained)
    known, test = ClassNames(finder.record.classes, ""), []
    for video in corpus.test:
        if was_seen(video.name, video.digest(), finder.record.training_videos):
            raise DassError(f"{video.path}: the run was trained on this video; test on others")
        tubes = []
        for tube in video.tubes:
            if (index := known.find(tube.label)) is None:
                raise DassError(f"{video.path}: has the class {tube.label!r}, which the run lacks")
            tubes.append(replace(tube, label=known.names[index]))
        test.append(replace(video, tubes=tubes))
    return evaluate(finder, replace(corpus, test=test), bank, frames, monitor or Monitor())


def check_scorable(corpus: Corpus) -> None:
    if not any(video.tubes for video in corpus.test):
        raise DassError(f"{corpus.test[0].path}: no test video has a box, so nothing can be scored")


def evaluate(
    finder: Finder, corpus: Corpus, bank: bool, frames: str, monitor: Monitor
) -> Evaluation:
    check_scorable(corpus)
    boxes = MeanAP()
    tubes = {method: {t: MeanAP() for t in VIDEO_THRESHOLDS} for method in (LABELLED, LINKED)}
    monitor.started("scoring", sum(video.frames for video in corpus.test))
    for video in corpus.test:
        found = finder.detect(video.pictures(), bank, monitor)
        own = boxes_of_frames(found, finder.record.classes)
        boxes.add_frames(own, video.tubes, annotated_only=frames == ANNOTATED)
        for method, tallies in tubes.items():
            joined = finder.join(found, link_only=method == LINKED)
            for threshold, tally in tallies.items():
                tally.add_tubes(joined, video.tubes, threshold)
    video_map = {method: {f"{t:g}": own[t].mean() for t in own} for method, own in tubes.items()}
    names, notes = [video.name for video in corpus.test], corpus.notes + finder.notes
    return Evaluation(
        boxes.mean(), boxes.precisions(), video_map, frames, bank, names, notes, corpus.folds
    )
