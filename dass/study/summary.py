"""Scores and averages a study's runs, and records the protocol behind the numbers."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dass.data.dataset import DataSet
from dass.errors import DassError
from dass.inference.evaluation import CHOSEN_ON
from dass.metrics.classes import evaluate_tracks
from dass.metrics.labelling import Labels
from dass.metrics.scores import PROTOCOLS, evaluate
from dass.report.predictions import read_written_labels, read_written_tracks
from dass.runs.config import LAST, TEST, VALIDATION
from dass.runs.record import SegmentationFolder
from dass.study.pool import Job


class Spread(NamedTuple):
    mean: float
    # The sample standard deviation; None for a single value.
    std: float | None

    @staticmethod
    def of(values: Sequence[float]) -> "Spread":
        return Spread(statistics.fmean(values), statistics.stdev(values) if values[1:] else None)

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.std is None else f" ± {self.std:.1f}")


@dataclass(frozen=True)
class Run:
    split: int
    seed: int
    epoch: int
    scores: dict[str, float]
    losses: list[float]
    ltam_weights: list[float] | None
    predictions: dict[str, Labels]
    # For overlapping classes, each video's (frames, classes).
    probabilities: list[NDArray[np.float32]]


@dataclass(frozen=True)
class Model:
    name: str
    epochs: int
    runs: list[Run]

    def scores(self, split: int | None = None) -> dict[str, Spread]:
        """Returns the spread over seeds of each seed's mean over splits, or of one split."""
        runs = [run for run in self.runs if split in (None, run.split)]
        by_seed = [[run for run in runs if run.seed == seed] for seed in {run.seed for run in runs}]
        return {
            key: Spread.of(sorted(statistics.fmean(r.scores[key] for r in own) for own in by_seed))
            for key in runs[0].scores
        }


@dataclass(frozen=True)
class Protocol:
    splits: list[int]
    splits_available: list[int]
    seeds: list[int]
    background: list[str]
    protocol: str
    last_segment_end: str
    epoch_choice: str
    validation_share: float | None
    folds: str  # "supplied", "by video", "by subject" or "by time"
    multi_label: bool = False

    def statements(self) -> dict[str, str]:
        covered = ", ".join(map(str, self.splits))
        count = len(self.splits_available)
        share = (
            f"all {count}" if len(self.splits) == count else f"ONLY {len(self.splits)} of {count}"
        )
        epoch = CHOSEN_ON[TEST]
        if self.epoch_choice == LAST:
            epoch = "the last"
        elif self.epoch_choice == VALIDATION:
            epoch = f"chosen on {self.validation_share:.0%} of the training videos, held out"
        spread = "mean over splits, then mean and sample standard deviation over seeds"
        classes = {"Background classes": ", ".join(self.background) or "none"}
        if self.multi_label:
            classes = {"Classes": "may overlap, and each score is a mean over them"}
        return {
            "Splits": f"{covered} ({share})",
            "Folds": self.folds,
            "Seeds": ", ".join(map(str, self.seeds)),
            "Figures": spread if self.seeds[1:] else "mean over splits; one seed has no spread",
            **classes,
            "Last segment": f"ends at {self.last_segment_end} (protocol {self.protocol})",
            "Epoch": epoch,
        }

    def __str__(self) -> str:
        return " ".join(f"{topic}: {text}." for topic, text in self.statements().items())


@dataclass(frozen=True)
class Summary:
    data: str
    classes: list[str]
    protocol: Protocol
    # Only the models whose runs all finished.
    models: list[Model]
    truths: dict[str, Labels]
    notes: list[str]
    failures: list[str]
    is_written: bool = False  # whether the folder's tables show this summary

    @property
    def keys(self) -> list[str]:
        """The table's scores, by their keys in `HEADINGS`."""
        return list(self.models[0].runs[0].scores) if self.models else []


def summarise(jobs: Sequence[Job], data: DataSet, failures: Sequence[tuple[Job, str]]) -> Summary:
    config = jobs[0].config
    protocol = Protocol(
        sorted({job.split for job in jobs}),
        data.division.numbers,
        sorted({job.config.seed for job in jobs}),
        [] if config.multi_label else data.classes.background(config.background),
        config.protocol,
        PROTOCOLS[config.protocol],
        config.choose_epoch,
        config.validation_share if config.choose_epoch == VALIDATION else None,
        data.division.describe(),
        config.multi_label,
    )
    failed, models = dict.fromkeys(job.name for job, _ in failures), []
    for name in dict.fromkeys(job.name for job in jobs if job.name not in failed):
        own = [job for job in jobs if job.name == name]
        runs = [_read_run(job, data, protocol) for job in own]
        models.append(Model(name, max(job.config.epochs or 0 for job in own), runs))
    tested = (name for split in protocol.splits for name in data.folds[split].test)
    return Summary(
        data.root.name,
        data.classes.names,
        protocol,
        models,
        {name: data.videos[name].labels for name in tested},
        [*data.notes, *data.coverage]
        + [f"{name} has no row, because not all its runs finished." for name in failed],
        [f"{job}: {error}" for job, error in failures],
    )


def _read_run(job: Job, data: DataSet, protocol: Protocol) -> Run:
    """Scores a run's predictions again, so that the table always reflects the current labels."""
    folder, videos = SegmentationFolder(job.folder), data.split(job.split).test
    results: dict[str, Any] = folder.read_results() or {}
    indices, predictions = {name: i for i, name in enumerate(data.classes.names)}, {}
    for video in videos:
        path = folder.prediction(video.name)
        if protocol.multi_label:
            tracks = read_written_tracks(path, data.classes.names)
            has_all = tracks and folder.probabilities(video.name).exists()
            values = tracks.values if tracks and has_all else np.empty(0, np.int8)
        else:
            values = np.array([indices[name] for name in read_written_labels(path, indices) or ()])
        if values.shape != video.labels.shape:
            raise DassError(
                f"{path}: no longer fits the video's length or classes; delete {folder.results} "
                "and run the study again"
            )
        predictions[video.name] = values
    both, probabilities = ([video.labels for video in videos], predictions.values()), []
    if protocol.multi_label:
        probabilities = [np.load(folder.probabilities(video)).T for video in predictions]
        scores = evaluate_tracks(*both, probabilities, protocol=protocol.protocol).headline()
    else:
        background = [indices[name] for name in protocol.background]
        scores = evaluate(*both, background=background, protocol=protocol.protocol).headline()
    details = results["losses"], results.get("ltam_weights"), predictions, probabilities
    return Run(job.split, job.config.seed, results["epoch"], scores, *details)
