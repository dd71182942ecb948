"""Frame accuracy, segmental edit score and segmental F1, as the field computes them."""

import operator
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dass.errors import DassError, check_choice
from dass.metrics.labelling import UNKNOWN
from dass.metrics.segments import OVERLAPS, action_segments, count_hits, edit_score

# The five scores' keys, and their headings.
HEADLINE = {"f1_10": "F1@10", "f1_25": "F1@25", "f1_50": "F1@50", "edit": "Edit", "acc": "Accuracy"}
# The headings of all scores: those of overlapping classes and of a single class too.
HEADINGS = HEADLINE | {"frame_f1": "Frame F1", "map": "mAP", "ap": "AP"}
HEADINGS |= {"frames": "Frames", "precision": "Precision", "recall": "Recall"}
# Where each protocol ends the last segment of a video of T frames.
PROTOCOLS = {"mstcn": "T", "legacy": "T-1"}
# The standard data sets' features, labels and predictions differ in length by a frame or so.
FRAME_TOLERANCE = 2


@dataclass(frozen=True)
class Scores:
    """The scores of one split. The lists have an entry for each IoU threshold in `OVERLAPS`.

    Attributes:
        acc: Frame accuracy in percent, over all known frames of all videos.
        edit: Segmental edit score in percent, averaged over videos.
        f1: Segmental F1 in percent, from the counts below.
        tp: The number of predicted segments that match a true one, summed over videos.
        fp: The number of predicted segments that match none.
        fn: The number of true segments that were not matched.
        videos: The number of videos.
        background: The labels that edit and F1 left out.
        protocol: The protocol that was used; see `evaluate`.
    """

    acc: float
    edit: float
    f1: list[float]
    tp: list[int]
    fp: list[int]
    fn: list[int]
    videos: int
    background: list[Hashable]
    protocol: str

    def headline(self) -> dict[str, float]:
        """Returns the five scores by their keys in `HEADLINE`, in the order that papers use."""
        return dict(zip(HEADLINE, (*self.f1, self.edit, self.acc), strict=True))


def evaluate(
    truths: Iterable[Any],
    predictions: Iterable[Any],
    *,
    background: Collection[Hashable] | None = None,
    protocol: str = "mstcn",
) -> Scores:
    """Computes frame accuracy, edit score and F1 for the videos of one split.

    Args:
        truths: For each video, a list, array or tensor of shape (frames,) with its true labels.
            Labels are class names or class numbers. None and −100 mean that a frame is unknown.
            No score counts it, and it ends the true and the predicted segment before it.
        predictions: The predicted labels, in the same form and order. A video's length may differ
            from its truth's by `FRAME_TOLERANCE` frames.
        background: Labels whose segments edit and F1 leave out. They still count for accuracy.
            By default the class called "background", in any letter case.
        protocol: "mstcn" ends the last segment of a video of T frames at T, and "legacy" at T - 1.
            Only F1 depends on it.

    Returns:
        The scores, in percent.

    Raises:
        DassError: If the protocol is unknown, or the two sides differ in their number of videos,
            in a video's length, or in using names or numbers.
    """
    check_protocol(protocol)
    pairs = _checked_pairs(truths, predictions)
    if background is None:
        labels = {label for pair in pairs for video in pair for label in set(video)}
        spellings = sorted(str(x) for x in labels if str(x).casefold() == "background")
        background = spellings or ["background"]
    background = _plain([background] if isinstance(background, str) else background)
    correct, frames, edits = 0, 0, []
    counts = np.zeros((3, len(OVERLAPS)), dtype=np.int64)
    for truth, prediction in pairs:
        unknown = [frame for frame in _unknown_frames(truth) if frame < len(prediction)]
        for frame in unknown:
            prediction[frame] = None
        # Frames that the prediction lacks count as wrong, and surplus ones not at all.
        correct += sum(map(operator.eq, truth, prediction)) - len(unknown)
        frames += len(truth) - truth.count(None)
        codes: dict[Hashable, int] = {}
        true = action_segments(truth, [*background, None], protocol, codes)
        predicted = action_segments(prediction, [*background, None], protocol, codes)
        edits.append(edit_score(true[:, 0], predicted[:, 0]))
        hits = count_hits(true, predicted)
        counts += np.stack([hits, len(predicted) - hits, len(true) - hits])
    tp, fp, fn = counts
    return Scores(
        acc=100 * correct / frames,
        edit=sum(edits) / len(edits),
        f1=(200 * tp / np.maximum(2 * tp + fp + fn, 1)).tolist(),
        tp=tp.tolist(),
        fp=fp.tolist(),
        fn=fn.tolist(),
        videos=len(pairs),
        background=background,
        protocol=protocol,
    )


def check_protocol(protocol: str) -> None:
    check_choice("protocol", protocol, PROTOCOLS)


def _unknown_frames(truth: list[Hashable]) -> list[int]:
    return [frame for frame, label in enumerate(truth) if label is None] if None in truth else []


def _plain(labels: Any) -> list[Hashable]:
    return labels.tolist() if hasattr(labels, "tolist") else list(labels)


def _checked_pairs(
    truths: Iterable[Any], predictions: Iterable[Any]
) -> list[tuple[list[Hashable], list[Hashable]]]:
    truths, predictions = list(truths), list(predictions)
    if not truths or len(truths) != len(predictions):
        raise DassError(
            f"got {len(truths)} true videos and {len(predictions)} predicted; scoring needs the "
            "same number of each, and at least one"
        )
    if any(np.isscalar(video) or np.ndim(video[:1]) != 1 for video in truths + predictions):
        raise DassError("truths and predictions must be lists of videos, each a label per frame")
    pairs = [(_plain(t), _plain(p)) for t, p in zip(truths, predictions, strict=True)]
    for index, (truth, prediction) in enumerate(pairs):
        if not truth or not prediction or abs(len(truth) - len(prediction)) > FRAME_TOLERANCE:
            raise DassError(
                f"video {index} has {len(truth)} true labels and {len(prediction)} predicted; "
                f"neither may be empty, and they may differ by {FRAME_TOLERANCE} at most"
            )
        if UNKNOWN in truth:
            truth[:] = [None if label == UNKNOWN else label for label in truth]
        first, other = (
            next((x for x in own if x is not None), None) for own in (truth, prediction)
        )
        if None not in (first, other) and isinstance(first, str) != isinstance(other, str):
            raise DassError(
                f"video {index}: one of the truth and the prediction has class names, and the "
                "other has class numbers"
            )
    if not (known := [pair for pair in pairs if pair[0].count(None) < len(pair[0])]):
        raise DassError("every true label is unknown, so there is nothing to score")
    return known
