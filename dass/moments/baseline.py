"""A baseline that ignores the video, and predicts where each query's spans lay in training."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.metrics.spans import Instance, Spans, detection_scores, grounding_scores, iou, suppress
from dass.moments.config import DETECTOR, Config
from dass.moments.corpus import Corpus
from dass.moments.finder import MAX_DETECTIONS
from dass.moments.text import words_of


def scores(corpus: Corpus, config: Config, shares: Spans) -> dict[str, float]:
    """Scores the model's candidate spans, ranked by their mean IoU with the training spans."""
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
