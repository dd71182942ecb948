"""Searches new videos for sentences or actions with a trained run."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dass.data.classes import ClassNames
from dass.data.features import Features
from dass.data.options import ReadOptions
from dass.errors import DassError
from dass.inference.inputs import Source, open_input
from dass.metrics.spans import Instance, Spans, suppress
from dass.moments.config import DETECTOR, GROUNDER
from dass.moments.corpus import Clock, binned
from dass.moments.networks import Detector, Grounder, Record, build_network
from dass.moments.text import MAX_WORDS, words_of
from dass.report.figures import write_score_map
from dass.runs.folder import RunFolder

MAX_DETECTIONS = 200
_MAX_MARKS = 10
# Sentences are scored in batches whose maps hold about this many values.
_VALUES_AT_ONCE = {"cpu": 2**24, "cuda": 2**27}


class Moment(NamedTuple):
    """A span that was found. Its seconds are None if the video's timing is unknown."""

    label: str  # the sentence, or the class
    start_frame: int
    end_frame: int  # exclusive
    start_seconds: float | None
    end_seconds: float | None
    score: float


@dataclass(frozen=True)
class Finder:
    """A trained 2D-TAN or S-2D-TAN run, as `load` returns it.

    2D-TAN runs have `find` and `sentence_scores`. S-2D-TAN runs have `detect` and `action_scores`.

    In every method, `source` is one video's features: a 2-D array of (channels, frames) or (frames,
    channels), the path of a feature file, or the result of `open`. Times in seconds need `fps` or
    `duration`, unless the run or the features record their timing.
    """

    network: Grounder | Detector
    record: Record
    epochs_trained: int

    @property
    def notes(self) -> list[str]:
        """A remark if training stopped early, or else an empty list."""
        return self.record.notes(self.epochs_trained)

    @property
    def shares(self) -> Spans:
        """The (candidates, 2) starts and ends of the candidates, as fractions of a video."""
        return self.network.video.shares

    def open(self, source: Source, **options: Any) -> Features:
        """Reads and checks a video's features once, for use in several calls.

        Args:
            source: The video's features.
            **options: `layout`, `key` and `fill_gaps`, as in `ReadOptions`.

        Returns:
            Features that the other methods accept as `source`.
        """
        record, own = self.record, self.record.source.reading
        given = own.for_features().overridden(options)
        return open_input(source, given, record.channels, record.columns, record.extraction)

    def find(
        self,
        source: Source,
        sentence: str,
        top: int = 5,
        *,
        fps: float | None = None,
        duration: float | None = None,
        picture: Path | str | None = None,
    ) -> list[Moment]:
        """Finds the spans of a video that best match a sentence.

        Args:
            source: The video's features.
            sentence: The query, of 1 to 200 words. Unknown words cause a warning.
            top: The largest number of spans to return.
            fps: The number of feature vectors per second.
            duration: The video's length in seconds, as an alternative to `fps`.
            picture: A file in which to `draw` the map of scores, with the best spans marked.

        Returns:
            The spans after non-maximum suppression, best first.
        """
        self._check_sentence(sentence)
        features = self.open(source)
        (scores,) = self.sentence_scores(features, [sentence])
        found = [each._replace(label=sentence) for each in self.ranked(features, scores, top)]
        moments = self._timed(found, features, fps, duration)
        if picture:
            marked = moments[:_MAX_MARKS]
            self.draw(picture, features, scores, sentence, marked, fps=fps, duration=duration)
        return moments

    def detect(
        self,
        source: Source,
        action: str | None = None,
        *,
        fps: float | None = None,
        duration: float | None = None,
        min_score: float = 0.0,
        top: int | None = None,
        picture: Path | str | None = None,
    ) -> list[Moment]:
        """Detects the actions in a video.

        Args:
            source: The video's features.
            action: If given, only the detections of this class are returned.
            fps: The number of feature vectors per second.
            duration: The video's length in seconds, as an alternative to `fps`.
            min_score: The lowest score to return.
            top: The largest number of spans to return.
            picture: A file in which to `draw` the map of scores, with the best spans marked.

        Returns:
            Up to 200 spans with their classes, best first.
        """
        label, features = self.class_named(action), self.open(source)
        scores, classes = self.action_scores(features)
        found = self._timed(
            self._detections(features, label, scores, classes), features, fps, duration
        )
        moments = [moment for moment in found if moment.score >= min_score][:top]
        if picture:
            scores = scores * classes[:, self.record.classes.index(label)] if label else scores
            title, marked = label or "any action", moments[:_MAX_MARKS]
            self.draw(picture, features, scores, title, marked, fps=fps, duration=duration)
        return moments

    def _check_sentence(self, sentence: str) -> None:
        self._grounder()
        words, known = words_of(sentence), set(self.record.vocabulary)
        if not 0 < len(words) <= MAX_WORDS:
            raise DassError(f"a sentence needs 1 to {MAX_WORDS} words, not {len(words)}")
        if known and (unknown := [word for word in words if word not in known]):
            if len(unknown) == len(words):
                raise DassError(f"the run knows none of the words of {sentence!r}")
            warnings.warn(f"the run does not know the words: {' '.join(unknown)}", stacklevel=3)

    def class_named(self, action: str | None) -> str | None:
        """Looks up one of the detector's classes, ignoring case and punctuation.

        Args:
            action: The name to look up. An unknown name raises a DassError.

        Returns:
            The run's own spelling of the name, or None if `action` is None.
        """
        self._detector()
        if action is None:
            return None
        spoken = ClassNames([" ".join(words_of(name)) for name in self.record.classes], "")
        index = ClassNames(self.record.classes, "").find(action)
        if (index := spoken.find(" ".join(words_of(action))) if index is None else index) is None:
            raise DassError(
                f"the run has no class {action!r}; it has {', '.join(self.record.classes[:40])}"
            )
        return self.record.classes[index]

    @torch.no_grad()
    def sentence_scores(self, source: Source, sentences: Sequence[str]) -> NDArray[np.float32]:
        """Scores every candidate span for each sentence. The video is encoded only once.

        Args:
            source: The video's features.
            sentences: The queries.

        Returns:
            Scores from 0 to 1, of shape (sentences, candidates). `shares` gives the spans.
        """
        network = self._grounder()
        candidates = network.candidates(self._bins(source))
        size = _VALUES_AT_ONCE[candidates.device.type] // network.plan.side**2
        parts = network.text(sentences).split(max(1, size // candidates.shape[2]))
        return torch.cat([network(candidates, part) for part in parts]).sigmoid().cpu().numpy()

    @torch.no_grad()
    def action_scores(self, source: Source) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Scores every candidate span as an action.

        Args:
            source: The video's features.

        Returns:
            The proposal scores, of shape (candidates,), and the class probabilities, of shape
            (candidates, classes). `shares` gives the spans.
        """
        proposals, classes = self._detector()(self._bins(source))
        return proposals[0].sigmoid().cpu().numpy(), classes[0].softmax(1).cpu().numpy()

    def ranked(self, features: Features, scores: NDArray[np.float32], top: int) -> list[Instance]:
        """Applies non-maximum suppression to the candidates.

        Args:
            features: The result of `open`.
            scores: A score for each candidate, of shape (candidates,).
            top: The largest number of spans to return.

        Returns:
            Unlabelled spans, best first, whose starts and ends count feature vectors.
        """
        spans = self.shares * features.frames
        kept = suppress(self.shares, scores, self.record.config.nms, top)
        return [Instance("", spans[n, 0], spans[n, 1], float(scores[n])) for n in kept]

    def detections(self, features: Features, label: str | None = None) -> list[Instance]:
        """Detects actions like `detect`, but without converting them to frames and seconds.

        Args:
            features: The result of `open`.
            label: If given, only this class is returned. It is the result of `class_named`.

        Returns:
            Up to 200 spans with classes, best first, whose starts and ends count feature vectors.
        """
        return self._detections(features, label, *self.action_scores(features))

    def _detections(
        self, features: Features, label: str | None, proposals: NDArray[Any], classes: NDArray[Any]
    ) -> list[Instance]:
        spans, scores = self.shares * features.frames, proposals * classes.max(1)
        names = [self.record.classes[n] for n in classes.argmax(1)]
        # Other classes suppress spans, but must not use up the places of the wanted one.
        limit = MAX_DETECTIONS if label is None else len(proposals)
        survivors = suppress(self.shares, proposals, self.record.config.nms, limit)
        kept = [n for n in survivors if label in (None, names[n])][:MAX_DETECTIONS]
        found = [Instance(names[n], spans[n, 0], spans[n, 1], float(scores[n])) for n in kept]
        return sorted(found, key=lambda each: -each.score)

    def draw(
        self,
        path: Path | str,
        source: Source,
        scores: NDArray[np.float32],
        title: str = "",
        marked: Sequence[Moment] = (),
        *,
        fps: float | None = None,
        duration: float | None = None,
    ) -> None:
        """Writes the map of the candidates' scores as a picture.

        Args:
            path: The .png file to write.
            source: The video's features.
            scores: A score for each candidate, of shape (candidates,).
            title: The picture's title.
            marked: Spans to highlight.
            fps: The number of feature vectors per second, for axes in seconds.
            duration: The video's length in seconds, as an alternative to `fps`.
        """
        features = self.open(source)
        edges = np.linspace(0, features.frames, self.record.config.chosen_clips + 1)
        unit, marks = "frames", [(float(m.start_frame), float(m.end_frame)) for m in marked]
        if clock := self._clock(features, fps, duration):
            unit, edges = "seconds", clock.seconds(edges)
            marks = [(m.start_seconds or 0, m.end_seconds or 0) for m in marked]
        spans = self.network.video.spans.cpu().numpy()
        write_score_map(Path(path), spans, scores, edges, unit, title, marks)

    def _bins(self, source: Source) -> Tensor:
        return torch.from_numpy(binned(self.open(source)))[None].to(self.network.video.spans.device)

    def _grounder(self) -> Grounder:
        if not isinstance(self.network, Grounder):
            raise DassError(f"this run of {DETECTOR} reads no sentences; use dass moments detect")
        return self.network

    def _detector(self) -> Detector:
        if not isinstance(self.network, Detector):
            raise DassError(f"this run of {GROUNDER} has no classes; use dass moments find")
        return self.network

    def _clock(self, features: Features, fps: float | None, duration: float | None) -> Clock | None:
        if duration is not None and not 0 < duration < np.inf:
            raise DassError(f"duration must be positive, not {duration}")
        fps = ReadOptions(fps=self.record.fps if fps is None else fps).fps
        return Clock.of(features, duration or (fps and features.frames / fps))

    def _timed(
        self, found: list[Instance], features: Features, fps: float | None, duration: float | None
    ) -> list[Moment]:
        clock, origin, moments = self._clock(features, fps, duration), features.origin, []
        for label, start, end, score in found:
            first = min(round(start), features.frames - 1)
            last = max(round(end), first + 1)
            if origin:
                first, last = origin.edges[[first, last]].tolist()
            times = clock.seconds([start, end]).tolist() if clock else [None, None]
            last = max(last, first + 1)
            moments.append(Moment(str(label), first, last, times[0], times[1], score))
        return moments


def load(run: Path | str, device: str | torch.device | None = None) -> Finder:
    """Opens a run folder that `train` wrote.

    Args:
        run: The run's folder.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.

    Returns:
        A `Finder`, which finds sentences or detects actions in new videos.
    """
    network, record, checkpoint = RunFolder(run, Record).load(build_network, device)
    return Finder(network, record, len(checkpoint.losses))
