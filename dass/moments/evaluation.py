"""Scores a run on held-out videos."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dass.data.classes import ClassNames
from dass.errors import DassError
from dass.metrics.spans import detection_scores, grounding_scores
from dass.moments.config import DETECTOR
from dass.moments.corpus import Corpus, read_corpus
from dass.moments.finder import Finder, load
from dass.progress import Monitor


@dataclass(frozen=True)
class Evaluation:
    """A run's scores on held-out videos.

    Attributes:
        model: "2d-tan" or "s-2d-tan".
        epoch: The number of epochs trained.
        videos: The number of test videos.
        spans: The number of true spans in them.
        scores: Percentages by name: R@n and mIoU for 2D-TAN; mAP, AR@n and AUC for S-2D-TAN.
        notes: Remarks on the data and the run.
        baseline: The same scores for a baseline that ignores the videos. Only `train` sets it.
    """

    model: str
    epoch: int
    videos: int
    spans: int
    scores: dict[str, float]
    notes: list[str]
    baseline: dict[str, float] | None = None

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
        if record.training_videos.get(video.name) == video.digest():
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
    return Evaluation(config.model, finder.epochs_trained, len(corpus.test), count, scores, notes)
