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
from dass.tubes.scores import VIDEO_THRESHOLDS, MeanAP, boxes_of_frames

LABELLED, LINKED = "labelled", "linked"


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
    """

    frame_map: float
    frame_ap: dict[str, float]
    video_map: dict[str, dict[str, float]]
    frames: str
    bank: bool
    test_videos: list[str]
    notes: list[str]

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
    own = Source(**given) if "data" in given else replace(finder.record.source, **given)
    corpus = read_corpus(own, test_only=True)
    known, test = ClassNames(finder.record.classes, ""), []
    for video in corpus.test:
        if finder.record.training_videos.get(video.name) == video.digest():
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
    return Evaluation(boxes.mean(), boxes.precisions(), video_map, frames, bank, names, notes)
