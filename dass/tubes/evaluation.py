"""Scores a run on a split's test videos."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from dass.data.classes import ClassNames
from dass.errors import DassError, check_choice
from dass.progress import Monitor
from dass.tubes.config import ANNOTATED, FRAMES, Source
from dass.tubes.corpus import Corpus, read_corpus
from dass.tubes.finder import Finder, load
from dass.tubes.scores import VIDEO_THRESHOLDS, Tally, boxes_of_frames

LABELLED, LINKED = "labelled", "linked"


@dataclass(frozen=True)
class Evaluation:
    frame_map: float  # at an IoU of 0.5
    frame_ap: dict[str, float]
    # Of tracks that DASS `labelled`, and of boxes that were only `linked`, by threshold.
    video_map: dict[str, dict[str, float]]
    frames: str
    bank: bool
    test_videos: list[str]
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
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
    """`frames` is all, or annotated. It and the fields of `source` are by default the run's."""
    finder = load(run, device)
    check_choice("frames", frames := frames or finder.record.config.frames, FRAMES)
    given = {name: value for name, value in source.items() if value is not None}
    own = Source(**given) if "data" in given else replace(finder.record.source, **given)
    corpus = read_corpus(own, test_only=True)
    known, test = ClassNames(finder.record.classes, ""), []
    for video in corpus.test:
        if finder.record.training_videos.get(video.name) == video.digest():
            raise DassError(f"{video.path}: the run was trained on this video")
        tubes = []
        for tube in video.tubes:
            if (index := known.find(tube.label)) is None:
                raise DassError(f"{video.path}: has {tube.label!r}, and the run has no such class")
            tubes.append(replace(tube, label=known.names[index]))
        test.append(replace(video, tubes=tubes))
    return evaluate(finder, replace(corpus, test=test), bank, frames, monitor or Monitor())


def check_scorable(corpus: Corpus) -> None:
    if not any(video.tubes for video in corpus.test):
        raise DassError(f"{corpus.test[0].path}: neither it nor another test video has a box")


def evaluate(
    finder: Finder, corpus: Corpus, bank: bool, frames: str, monitor: Monitor
) -> Evaluation:
    check_scorable(corpus)
    boxes = Tally()
    tubes = {way: {t: Tally() for t in VIDEO_THRESHOLDS} for way in (LABELLED, LINKED)}
    monitor.started("scoring", sum(video.frames for video in corpus.test))
    for video in corpus.test:
        found = finder.detect(video.pictures(), bank, monitor)
        own = boxes_of_frames(found, finder.record.classes)
        boxes.add_frames(own, video.tubes, annotated_only=frames == ANNOTATED)
        for way, tallies in tubes.items():
            joined = finder.join(found, link_only=way == LINKED)
            for threshold, tally in tallies.items():
                tally.add_tubes(joined, video.tubes, threshold)
    video_map = {way: {f"{t:g}": own[t].mean() for t in own} for way, own in tubes.items()}
    names, notes = [video.name for video in corpus.test], corpus.notes + finder.notes
    return Evaluation(boxes.mean(), boxes.precisions(), video_map, frames, bank, names, notes)
