"""Predictions against the truth: over all, for each class, and for each recording."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dass.errors import DassError
from dass.metrics.classes import ClassScores, TrackScores, class_scores, evaluate_tracks
from dass.metrics.labelling import UNKNOWN, FrameLabel, Labelling, Labels, known_frames
from dass.metrics.scores import Scores, evaluate


@dataclass(frozen=True, eq=False)
class Comparison:
    """The true and predicted labels of some videos, by name. They all have the same `classes`."""

    true: dict[str, Labelling]
    predicted: dict[str, Labelling]
    background: Sequence[str]
    protocol: str

    @cached_property
    def truths(self) -> dict[str, list[FrameLabel]]:
        return {video: labels.names() for video, labels in self.true.items()}

    @cached_property
    def predictions(self) -> dict[str, list[FrameLabel]]:
        return {video: labels.names() for video, labels in self.predicted.items()}

    @cached_property
    def scores(self) -> Scores | TrackScores:
        if not self._known:
            raise DassError(
                f"no frame of {', '.join(self.true)[:200]} is labelled, so none is scored"
            )
        return self._scores_of(self._known)

    @cached_property
    def by_video(self) -> dict[str, dict[str, float]]:
        """Each video's own scores. Those of tracks are NaN if neither side has any class."""
        found = {video: self._scores_of([video]).headline() for video in self._known}
        for video in found:
            if not (self.true[video].present() or self.predicted[video].present()):
                found[video] = dict.fromkeys(found[video], np.nan)
            elif "map" in found[video] and not self.true[video].present():
                found[video]["map"] = np.nan
        return found

    @cached_property
    def by_class(self) -> dict[str, dict[str, float]]:
        """The true `frames` and the scores of each class that either side has."""
        scores = self._class_scores()
        return {
            name: {"frames": int(scores.frames[index]), **scores.of(index)}
            for index, name in enumerate(self._first.classes)
            if np.isfinite(scores.frame_f1[index])
        }

    @property
    def _first(self) -> Labelling:
        return next(iter(self.predicted.values()))

    @cached_property
    def _known(self) -> list[str]:
        return [video for video, own in self.true.items() if known_frames(own.values).any()]

    def _pair(self, video: str) -> tuple[Labels, Labels]:
        """Frames that the prediction lacks have no class, and surplus ones are dropped."""
        truth, found = self.true[video].values, self.predicted[video].values
        missing = np.full((max(0, len(truth) - len(found)), *truth.shape[1:]), UNKNOWN, found.dtype)
        return truth, np.concatenate([found[: len(truth)], missing])

    def _probabilities(self, videos: list[str]) -> list[np.ndarray] | None:
        found = [own for v in videos if (own := self.predicted[v].probabilities) is not None]
        return found if found and self._first.is_multi_label else None

    def _scores_of(self, videos: list[str]) -> Scores | TrackScores:
        if self._first.is_multi_label:
            truths, predictions = zip(*map(self._pair, videos), strict=True)
            probabilities = self._probabilities(videos)
            return evaluate_tracks(truths, predictions, probabilities, protocol=self.protocol)
        return evaluate(
            [self.truths[video] for video in videos],
            [self.predictions[video] for video in videos],
            background=self.background,
            protocol=self.protocol,
        )

    def _class_scores(self) -> ClassScores:
        pairs, probabilities = map(self._pair, self._known), self._probabilities(self._known)
        return class_scores(pairs, len(self._first.classes), self.protocol, probabilities)
