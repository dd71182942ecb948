"""Scores a run on a split's test videos."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dass.data.classes import ClassNames
from dass.data.dataset import Split, read_split
from dass.data.features import CHANNELS_FIRST
from dass.errors import DassError
from dass.metrics import Scores, evaluate
from dass.report.scores import scores_as_json
from dass.training.batches import label_digest
from dass.training.predictor import Predictor, load


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    truths: dict[str, list[str]]
    predictions: dict[str, list[str]]
    model: str
    split: int
    seed: int | None  # unknown for imported weights, like the epoch
    epoch: int | None
    notes: list[str]

    @property
    def title(self) -> str:
        if self.epoch is None:
            return f"{self.model}, split {self.split}, imported weights"
        return f"{self.model}, split {self.split}, seed {self.seed}, last epoch ({self.epoch})"

    def as_json(self) -> dict[str, Any]:
        return {
            **scores_as_json(self.scores),
            "model": self.model,
            "split": self.split,
            "seed": self.seed,
            "epoch": self.epoch,
            "epoch_choice": "unknown" if self.epoch is None else "last",
            "test_videos": list(self.truths),
            "notes": self.notes,
        }


def evaluate_run(
    run: Path | str,
    *,
    data: Path | str | None = None,
    split: int | None = None,
    layout: str | None = None,
    background: Sequence[str] | None = None,
    protocol: str | None = None,
    device: str | None = None,
) -> Evaluation:
    """Arguments left out are the run's own. The run folder is not changed."""
    predictor = load(run, device)
    config = predictor.record.config
    if predictor.record.imported_from is not None and (data is None or split is None):
        raise DassError(f"{run}: imported weights name no test videos; pass --data and --split")
    if data is None:
        data, layout = config.data, layout or config.layout
        if not Path(data).is_dir():
            raise DassError(f"{data}: the run's data set is no longer there; pass --data")
    number = config.split if split is None else split
    videos = read_split(data, number, layout=layout, test_only=True)
    for video in videos.test:
        if predictor.record.training_videos.get(video.name) == label_digest(
            video, videos.classes.names
        ):
            raise DassError(
                f"{video.path}: the run was trained on this video, so cannot be tested on it"
            )
    return evaluate_split(predictor, videos, number, background, protocol)


def evaluate_split(
    predictor: Predictor,
    videos: Split,
    number: int,
    background: Sequence[str] | None = None,
    protocol: str | None = None,
) -> Evaluation:
    record, config = predictor.record, predictor.record.config
    if videos.channels != record.channels:
        raise DassError(
            f"{videos.test[0].path}: has {videos.channels} channels, but the model takes "
            f"{record.channels}"
        )
    # By name, since another mapping may order the classes differently.
    known = ClassNames(record.classes, "the run's classes")
    names = {}
    for label in sorted({label for video in videos.test for label in video.labels.tolist()}):
        index = known.find(videos.classes.names[label])
        if index is None:
            raise DassError(
                f"{videos.classes.source}: the run has no class {videos.classes.names[label]!r}"
            )
        names[label] = record.classes[index]

    truths = {video.name: [names[i] for i in video.labels.tolist()] for video in videos.test}
    predictions = {
        video.name: predictor.predict(video.features(), layout=CHANNELS_FIRST)
        for video in videos.test
    }
    scores = evaluate(
        truths.values(),
        predictions.values(),
        background=known.background(config.background if background is None else background),
        protocol=protocol or config.protocol,
    )
    notes = [*videos.notes, *predictor.notes]
    if record.imported_from is not None:
        notes.append(f"Which videos {record.imported_from} was trained on is not known.")
        return Evaluation(scores, truths, predictions, config.model, number, None, None, notes)
    epoch = predictor.epochs_trained
    return Evaluation(scores, truths, predictions, config.model, number, config.seed, epoch, notes)
