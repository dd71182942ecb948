"""Scores a run on test videos, and a baseline that ignores the video."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.data.classes import ClassNames
from dass.data.subjects import SUPPLIED
from dass.errors import DassError
from dass.metrics.spans import Instance, Spans, detection_scores, grounding_scores, iou, suppress
from dass.moments.config import DETECTOR, Config
from dass.moments.corpus import Corpus, read_corpus
from dass.moments.finder import MAX_DETECTIONS, Finder, load
from dass.moments.resolution import ceiling, describe_ceiling
from dass.moments.text import words_of
from dass.progress import Monitor
from dass.runs.record import was_seen


@dataclass(frozen=True)
class Evaluation:
    """A run's scores on held-out videos.

    Attributes:
        model: "2d-tan" or "s-2d-tan".
        epoch: The number of epochs trained.
        videos: The number of test videos.
        spans: The number of true spans in them.
        scores: Percentages by name: R@n and mIoU for 2D-TAN; mAP, AR@n and AUC for S-2D-TAN.
        ceiling: For each scored IoU, the percentage of true spans that some candidate matches.
        notes: Remarks on the data and the run.
        baseline: The same scores for a baseline that ignores the videos. Only `train` sets it.
        folds: How the splits were made: "supplied", "by video" or "by subject".
    """

    model: str
    epoch: int
    videos: int
    spans: int
    scores: dict[str, float]
    ceiling: dict[str, float]
    notes: list[str]
    baseline: dict[str, float] | None = None
    folds: str = SUPPLIED

    def as_json(self) -> dict[str, Any]:
        """Returns the fields as a dictionary that `json.dump` accepts."""
        return asdict(self)


def evaluate_run(
    run: Path | str,
    *,
    data: Path | str | None = None,
    split: int | None = None,
    sentences: Path | str | None = None,
    durations: list[str] | None = None,
    device: str | None = None,
    monitor: Monitor | None = None,
    **options: Any,
) -> Evaluation:
    """Scores a run on test videos. A video that it was trained on raises a DassError.

    Args:
        run: The run folder.
        data: The data set. This and the next three arguments default to the run's own.
        split: The split whose test videos are scored, counted from 1.
        sentences: A file of test sentences.
        durations: Tables of the videos' lengths, with the columns id and length.
        device: The torch device. The default is a GPU if there is one.
        monitor: Receives progress.
        **options: Fields of `ReadOptions` that replace the run's own.

    Returns:
        The scores, without a baseline.
    """
    finder = load(run, device)
    record, own = finder.record, finder.record.source
    reading = replace(
        own.reading, folds=None, group_by=None, layout=None if data else own.reading.layout
    )
    source = replace(
        own,
        data=str(data or own.data),
        split=own.split if split is None else split,
        test_sentences=str(sentences) if sentences else own.test_sentences,
        durations=durations or own.durations,
        reading=reading.overridden(options),
    )
    corpus = read_corpus(
        source,
        record.config.model,
        test_only=True,
        channels=record.channels,
        columns=record.columns,
    )
    for video in corpus.test:
        path = video.features.source
        if record.extraction:
            record.extraction.check(video.features.origin, path)
        if video.features.channels != record.channels:
            raise DassError(
                f"{path}: has {video.features.channels} channels, not {record.channels}"
            )
        if was_seen(video.name, video.digest(), record.training_videos):
            raise DassError(f"{path}: the run was trained on this video; test on other videos")
    return evaluate(finder, corpus, monitor or Monitor())


def evaluate(finder: Finder, corpus: Corpus, monitor: Monitor) -> Evaluation:
    config, notes = finder.record.config, corpus.notes + finder.notes
    monitor.started("scoring", len(corpus.test))
    if config.model == DETECTOR:
        known, found, truths = ClassNames(finder.record.classes, ""), {}, {}
        for video in corpus.test:
            found[video.name] = finder.detections(video.features)
            # Match classes by name, because another mapping may spell them differently.
            truths[video.name] = [
                truth
                if (n := known.find(str(truth.label))) is None
                else truth._replace(label=known.names[n])
                for truth in video.truths
            ]
            monitor.advanced(1)
        if unseen := {str(t.label) for own in truths.values() for t in own} - set(known.names):
            notes.append(f"Classes absent from training score 0: {', '.join(sorted(unseen)[:12])}.")
        scores = detection_scores(found, truths)
    else:
        ranked, spans = [], []
        for video in (video for video in corpus.test if video.truths):
            for own in finder.sentence_scores(video.features, [str(t.label) for t in video.truths]):
                best = finder.ranked(video.features, own, 5)
                ranked.append(np.array([each[1:3] for each in best]))
            spans += [truth[1:3] for truth in video.truths]
            monitor.advanced(1)
        scores = grounding_scores(ranked, spans, config.thresholds)
    count = sum(len(video.truths) for video in corpus.test)
    reached = ceiling(config, corpus.test)
    notes.append(describe_ceiling(config, reached))
    return Evaluation(
        config.model,
        finder.epochs_trained,
        len(corpus.test),
        count,
        scores,
        reached,
        notes,
        folds=corpus.folds,
    )


def baseline_scores(corpus: Corpus, config: Config, shares: Spans) -> dict[str, float]:
    """Scores a baseline that ranks candidates by their mean IoU with the training spans."""
    return (_detecting if config.model == DETECTOR else _grounding)(corpus, config, shares)


def _training_spans(corpus: Corpus, keys_of: Callable[[str], list[Any]]) -> dict[Any, list[Spans]]:
    """Groups the training spans, as fractions of their videos, by the keys of their labels."""
    spans = defaultdict(list)
    for video in corpus.train:
        for truth in video.truths:
            for key in keys_of(str(truth.label)):
                spans[key].append(np.divide(truth[1:3], video.features.frames))
    return spans


def _total_overlap(shares: Spans, spans: Sequence[Spans]) -> NDArray[np.float64]:
    return sum((iou(shares, span)[:, 0] for span in spans), np.zeros(len(shares)))


def _grounding(corpus: Corpus, config: Config, shares: Spans) -> dict[str, float]:
    # The empty key holds every training span, for sentences that training never showed.
    seen = _training_spans(corpus, lambda label: [tuple(words_of(label)), ()])

    @functools.cache
    def best(key: tuple[str, ...]) -> Spans:
        return shares[suppress(shares, _total_overlap(shares, seen[key]), config.nms, 5)]

    ranked, truths = [], []
    for video in corpus.test:
        for truth in video.truths:
            key = tuple(words_of(str(truth.label)))
            ranked.append(best(key if key in seen else ()) * video.features.frames)
            truths.append(truth[1:3])
    return grounding_scores(ranked, truths, config.thresholds)


def _detecting(corpus: Corpus, config: Config, shares: Spans) -> dict[str, float]:
    usual = []
    for label, spans in _training_spans(corpus, lambda label: [label]).items():
        totals = _total_overlap(shares, spans)
        kept = suppress(shares, totals, config.nms, MAX_DETECTIONS)
        usual += [(label, shares[index], totals[index]) for index in kept]
    usual = sorted(usual, key=lambda each: -each[2])[:MAX_DETECTIONS]
    found = {
        video.name: [
            Instance(label, a * frames, b * frames, score) for label, (a, b), score in usual
        ]
        for video in corpus.test
        for frames in [video.features.frames]
    }
    return detection_scores(found, {video.name: video.truths for video in corpus.test})
