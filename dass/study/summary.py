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
from dass.metrics.scores import HEADLINE, PROTOCOLS, evaluate
from dass.report.predictions import read_written_labels
from dass.runs.config import LAST, TEST, VALIDATION
from dass.runs.record import SegmentationFolder
from dass.study.pool import Job

Labels = dict[str, NDArray[np.int64]]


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
    predictions: Labels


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
            for key in HEADLINE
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
    folds: str  # "supplied", "by video" or "by subject"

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
        return {
            "Splits": f"{covered} ({share})",
            "Folds": self.folds,
            "Seeds": ", ".join(map(str, self.seeds)),
            "Figures": spread if self.seeds[1:] else "mean over splits; one seed has no spread",
            "Background classes": ", ".join(self.background) or "none",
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
    truths: Labels
    notes: list[str]
    failures: list[str]
    is_written: bool = False  # whether the folder's tables show this summary


def summarise(jobs: Sequence[Job], data: DataSet, failures: Sequence[tuple[Job, str]]) -> Summary:
    config = jobs[0].config
    protocol = Protocol(
        sorted({job.config.split for job in jobs}),
        data.division.numbers,
        sorted({job.config.seed for job in jobs}),
        data.classes.background(config.background),
        config.protocol,
        PROTOCOLS[config.protocol],
        config.choose_epoch,
        config.validation_share if config.choose_epoch == VALIDATION else None,
        data.division.describe(),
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
        data.notes + [f"{name} has no row, because not all its runs finished." for name in failed],
        [f"{job}: {error}" for job, error in failures],
    )


def _read_run(job: Job, data: DataSet, protocol: Protocol) -> Run:
    """Scores a run's predictions again, so that the table always reflects the current labels."""
    folder, split = SegmentationFolder(job.folder), job.config.split
    results: dict[str, Any] = folder.read_results() or {}
    indices, predictions = {name: i for i, name in enumerate(data.classes.names)}, {}
    for video in data.folds[split].test:
        names = read_written_labels(folder.prediction(video), indices)
        if names is None or len(names) != len(data.videos[video].labels):
            raise DassError(
                f"{folder.prediction(video)}: no longer fits the video's length or classes; "
                f"delete {folder.results} and run the study again"
            )
        predictions[video] = np.array([indices[name] for name in names])
    scores = evaluate(
        [data.videos[video].labels for video in predictions],
        predictions.values(),
        background=[indices[name] for name in protocol.background],
        protocol=protocol.protocol,
    )
    details = results["losses"], results.get("ltam_weights"), predictions
    return Run(split, job.config.seed, results["epoch"], scores.headline(), *details)
