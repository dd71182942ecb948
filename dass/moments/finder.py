"""A trained run, ready to search new videos."""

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
from dass.moments.networks import Detector, Grounder
from dass.moments.record import Record, build_network
from dass.moments.text import MAX_WORDS, words_of
from dass.moments.videos import Clock, binned
from dass.report.figures import write_score_map
from dass.runs.folder import RunFolder

MAX_DETECTIONS = 200
# Sentences at once, as values of one map.
_VALUES_AT_ONCE = {"cpu": 2**24, "cuda": 2**27}


class Moment(NamedTuple):
    label: str  # the sentence, or the class
    start_frame: int
    end_frame: int  # exclusive
    start_seconds: float | None
    end_seconds: float | None
    score: float


@dataclass(frozen=True)
class Finder:
    """Methods take a 2-D array, a feature file's path, or what `open` gave. Times need `fps` or the
    video's `duration`, unless the run or the features have them."""

    network: Grounder | Detector
    record: Record
    epochs_trained: int

    @property
    def notes(self) -> list[str]:
        return self.record.notes(self.epochs_trained)

    @property
    def shares(self) -> Spans:
        """Each candidate's start and end, as shares of a video."""
        return self.network.video.shares

    def open(self, source: Source, **options: Any) -> Features:
        """`options` are `layout`, `key` and `fill_gaps`, as for a data set."""
        record, own = self.record, self.record.source.reading
        given = ReadOptions(key=own.key, fill_gaps=own.fill_gaps).overridden(options)
        return open_input(source, given, record.channels, record.columns, record.extraction)

    def find(
        self,
        source: Source,
        sentence: str,
        top: int = 5,
        *,
        fps: float | None = None,
        duration: float | None = None,
    ) -> list[Moment]:
        """The best spans, without those that overlap a better one."""
        self._check_sentence(sentence)
        features = self.open(source)
        ranked = self.ranked(features, self.sentence_scores(features, [sentence])[0], top)
        return self._timed(
            [each._replace(label=sentence) for each in ranked], features, fps, duration
        )

    def detect(
        self,
        source: Source,
        action: str | None = None,
        *,
        fps: float | None = None,
        duration: float | None = None,
    ) -> list[Moment]:
        """Up to 200 spans with their classes, or those of them that are `action`, best first."""
        label, features = self.class_named(action), self.open(source)
        found = [each for each in self.detections(features) if label in (None, each.label)]
        return self._timed(found, features, fps, duration)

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
        """(sentences, candidates). What comes before the text is computed once."""
        network = self._grounder()
        candidates = network.candidates(self._bins(source))
        size = _VALUES_AT_ONCE[candidates.device.type] // (
            network.plan.side**2 * candidates.shape[2]
        )
        parts = network.text(sentences).split(max(1, size))
        return torch.cat([network(candidates, part) for part in parts]).sigmoid().cpu().numpy()

    @torch.no_grad()
    def action_scores(self, source: Source) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Each candidate's score as a proposal, and (candidates, classes) probabilities."""
        proposals, classes = self._detector()(self._bins(source))
        return proposals[0].sigmoid().cpu().numpy(), classes[0].softmax(1).cpu().numpy()

    def ranked(self, features: Features, scores: NDArray[np.float32], top: int) -> list[Instance]:
        """In vectors, and without labels."""
        spans = self.shares * features.frames
        kept = suppress(self.shares, scores, self.record.config.nms, top)
        return [Instance("", spans[n, 0], spans[n, 1], float(scores[n])) for n in kept]

    def detections(self, features: Features) -> list[Instance]:
        """In vectors."""
        proposals, classes = self.action_scores(features)
        found = []
        spans = self.shares * features.frames
        for index in suppress(self.shares, proposals, self.record.config.nms, MAX_DETECTIONS):
            name, score = self.record.classes[classes[index].argmax()], classes[index].max()
            found.append(
                Instance(name, spans[index, 0], spans[index, 1], float(proposals[index] * score))
            )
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
        """Writes a PNG of a score for each candidate."""
        features = self.open(source)
        edges = np.linspace(0, features.frames, self.record.config.clips + 1)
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
            moments.append(
                Moment(str(label), first, max(last, first + 1), times[0], times[1], score)
            )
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
