"""What a run stores. docs/runs.md describes the format."""

import dataclasses
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from dass.data.origins import Extraction
from dass.errors import DassError
from dass.files import read_text, write_atomically, write_json
from dass.runs.config import TrainConfig
from dass.runs.logs import LOG_FILE
from dass.training.migrations import FORMAT_VERSION, migrated


@dataclass(frozen=True)
class RunRecord:
    config: TrainConfig
    classes: list[str]
    channels: int
    # A digest of each training video's labels, by name: it recognises a changed or a seen video.
    training_videos: dict[str, str]
    imported_from: str | None = None  # the name of another code's checkpoint
    validation_videos: dict[str, str] = field(default_factory=dict)
    columns: list[str] | None = None  # of features that came as tables
    processes: int = 1
    extraction: Extraction | None = None  # of features that `dass extract` made
    # The classes annotated in each training video, if they are not all.
    labelled: dict[str, list[str]] | None = None
    federation: dict[str, Any] | None = None  # the settings of a run across sites

    @property
    def videos_per_step(self) -> int:
        return self.config.batch_size * self.config.accumulate * self.processes


@dataclass(frozen=True)
class Checkpoint:
    losses: list[float]  # one mean per finished epoch
    model: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    normalization: dict[str, Tensor]  # `mean` and `deviation` by channel, or nothing
    # Where scores choose the epoch: the best one's weights, and each one's five scores.
    chosen: dict[str, Tensor] = field(default_factory=dict)
    scores: list[dict[str, float]] = field(default_factory=list)
    average: dict[str, Tensor] = field(default_factory=dict)  # of the weights, if one is kept


def best_epoch(scores: list[dict[str, float]]) -> int | None:
    """The first with the highest sum of scores, counted from 1."""
    sums = [sum(epoch.values()) for epoch in scores]
    return sums.index(max(sums)) + 1 if sums else None


IMAGES = "images"
_COMMANDS: dict[object, str] = {None: "dass train", IMAGES: "dass federate on images"}
_GROUPS = ("model", "optimizer", "normalization", "chosen", "average")


class RunFiles(ABC):
    """What the runs of every task have."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.record = self.path / "run.json"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.results = self.path / "results.json"
        self.logs = self.path / "tensorboard"

    @abstractmethod
    def read_record(self) -> object: ...

    def check_available(self, *, reuse: bool) -> None:
        """Training may go into a new or empty folder or, when asked, into an earlier run's."""
        if self.record.exists():
            if not reuse:
                raise DassError(
                    f"{self.path}: holds a run already; choose another folder, pass --overwrite, "
                    "or train on with --resume"
                )
            self.read_record()
        elif self.path.is_file() or any(not p.name.startswith(".") for p in self.path.glob("*")):
            raise DassError(f"{self.path}: exists and is not a run; choose a new or empty folder")

    def check_request(self, *, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise DassError("pass --resume or --overwrite, not both")
        self.check_available(reuse=resume or overwrite)

    def read_results(self) -> dict[str, Any] | None:
        """None unless the run is finished."""
        if not self.results.exists():
            return None
        try:
            return dict(json.loads(read_text(self.results)))
        except (ValueError, TypeError) as error:
            raise DassError(f"{self.results}: damaged or not ours: {error!r}") from error

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        tensors = {
            f"{group}/{key}": tensor.cpu().contiguous()
            for group in _GROUPS
            for key, tensor in getattr(checkpoint, group).items()
        }
        metadata = {
            "losses": json.dumps(checkpoint.losses),
            "scores": json.dumps(checkpoint.scores),
        }
        write_atomically(self.checkpoint, safetensors.torch.save(tensors, metadata))

    def epochs_trained(self) -> int:
        return len(self.read_checkpoint(with_tensors=False).losses)

    def read_checkpoint(self, *, with_tensors: bool = True) -> Checkpoint:
        if not self.checkpoint.is_file():
            raise DassError(f"{self.checkpoint}: no such file; the run has not finished an epoch")
        groups: dict[str, dict[str, Tensor]] = {group: {} for group in _GROUPS}
        try:
            with safetensors.safe_open(self.checkpoint, "pt") as file:
                for name in file.keys() if with_tensors else ():
                    group, _, key = name.partition("/")
                    # A copy, or the file would stay mapped while training replaces it.
                    groups[group][key] = file.get_tensor(name).clone()
                metadata = file.metadata()
                scores = json.loads(metadata.get("scores", "[]"))
                return Checkpoint(json.loads(metadata["losses"]), **groups, scores=scores)
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise DassError(f"{self.checkpoint}: damaged or not ours: {error}") from error


class RunFolder(RunFiles):
    """Of segmentation."""

    def __init__(self, path: Path | str) -> None:
        super().__init__(path)
        self.timeline = self.path / "timeline.png"
        self.predictions = self.path / "predictions"

    def prediction(self, video: str) -> Path:
        return self.predictions / Path(f"{video}.txt").name

    def start(self, record: RunRecord, *, keep_checkpoint: bool) -> None:
        """Removes only what training writes: the user's own files stay."""
        videos = (self.read_results() or {}).get("test_videos", [])
        stale = [self.results, self.timeline, *map(self.prediction, videos)]
        for path in stale if keep_checkpoint else [*stale, self.checkpoint, self.logs / LOG_FILE]:
            path.unlink(missing_ok=True)
        write_json(self.record, {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)})

    def read_record(self) -> RunRecord:
        if not self.record.is_file():
            raise DassError(f"{self.path}: not a run folder: it has no {self.record.name}")
        try:
            content = json.loads(read_text(self.record))
            version, task = content.pop("format_version"), content.pop("task", None)
            if task is None:
                config = migrated(content.pop("config", None), version, self.record)
                if made := content.get("extraction"):
                    content["extraction"] = Extraction(**made)
                return RunRecord(TrainConfig(**config), **content)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DassError(f"{self.record}: damaged or not ours: {error!r}") from error
        raise other_task(self.path, task, None)


def is_image_run(run: Path) -> bool:
    try:
        return bool(json.loads(read_text(run / "run.json"))["task"] == IMAGES)
    except (ValueError, KeyError, TypeError):
        # Opening it as a run of segmentation then says what is wrong.
        return False


def other_task(run: Path, task: object, wanted: str | None) -> DassError:
    """A record of segmentation names none."""
    maker, needed = (_COMMANDS.get(name, f"dass {name} train") for name in (task, wanted))
    return DassError(f"{run}: is a run of {maker}, and this takes one of {needed}")
