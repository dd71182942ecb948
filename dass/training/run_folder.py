"""What a run stores. docs/runs.md describes the format."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock
import safetensors
import safetensors.torch
from torch import Tensor

from dass.errors import DassError
from dass.files import read_text, write_atomically, write_json
from dass.training.config import TrainConfig

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunRecord:
    config: TrainConfig
    classes: list[str]
    channels: int
    # A digest of each training video's labels, by name: it recognises a changed or a seen video.
    training_videos: dict[str, str]
    imported_from: str | None = None  # the name of another code's checkpoint


@dataclass(frozen=True)
class Checkpoint:
    losses: list[float]  # one mean per finished epoch
    model: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    normalization: dict[str, Tensor]  # `mean` and `deviation` by channel, or nothing


_GROUPS = ("model", "optimizer", "normalization")


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.record = self.path / "run.json"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.results = self.path / "results.json"
        self.timeline = self.path / "timeline.png"
        self.predictions = self.path / "predictions"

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

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout as error:
            raise DassError(f"{self.path}: another process is training into it") from error
        with lock:
            yield

    def remove_results(self) -> None:
        """Only what training writes: the user's own files stay."""
        if self.results.exists():
            for video in json.loads(read_text(self.results))["test_videos"]:
                (self.predictions / Path(f"{video}.txt").name).unlink(missing_ok=True)
        self.timeline.unlink(missing_ok=True)
        self.results.unlink(missing_ok=True)

    def write_record(self, record: RunRecord) -> None:
        write_json(self.record, {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)})

    def read_record(self) -> RunRecord:
        if not self.record.is_file():
            raise DassError(f"{self.path}: not a run folder: it has no {self.record.name}")
        try:
            content = json.loads(read_text(self.record))
            version = content.pop("format_version")
            if version == FORMAT_VERSION:
                return RunRecord(TrainConfig(**content.pop("config")), **content)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DassError(f"{self.record}: damaged or not ours: {error!r}") from error
        raise DassError(
            f"{self.record}: has format version {version}, and this release reads "
            f"{FORMAT_VERSION}; upgrade dass"
        )

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        tensors = {
            f"{group}/{key}": tensor.cpu()
            for group in _GROUPS
            for key, tensor in getattr(checkpoint, group).items()
        }
        metadata = {"losses": json.dumps(checkpoint.losses)}
        write_atomically(self.checkpoint, safetensors.torch.save(tensors, metadata))

    def read_checkpoint(self) -> Checkpoint:
        if not self.checkpoint.is_file():
            raise DassError(f"{self.checkpoint}: no such file; the run has not finished an epoch")
        groups: dict[str, dict[str, Tensor]] = {group: {} for group in _GROUPS}
        try:
            with safetensors.safe_open(self.checkpoint, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    group, _, key = name.partition("/")
                    # A copy, or the file would stay mapped while training replaces it.
                    groups[group][key] = file.get_tensor(name).clone()
                return Checkpoint(json.loads(file.metadata()["losses"]), **groups)
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise DassError(f"{self.checkpoint}: damaged or not ours: {error}") from error
