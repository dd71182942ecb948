"""What a Two-Stream run stores. docs/two-stream.md describes the format."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import pydantic
import safetensors
import safetensors.torch
from torch import Tensor

from dass.errors import DassError
from dass.files import read_text, write_atomically, write_json
from dass.video.two_stream.config import Config

_FORMAT_VERSION = 1
_GROUPS = ("model", "momentum", "svm")


@dataclass(frozen=True)
class Task:
    """One data set."""

    classes: list[str]
    # Of its files, so that none of them is later scored as a test clip.
    digests: list[str]


@dataclass(frozen=True)
class Record:
    config: Config
    tasks: list[Task]


@dataclass(frozen=True)
class Checkpoint:
    step: int
    model: dict[str, Tensor]
    momentum: dict[str, Tensor]
    svm: dict[str, Tensor]  # by the task's number, once training has ended


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.record = self.path / "two_stream.json"
        self.checkpoint = self.path / "checkpoint.safetensors"

    def check_available(self, *, reuse: bool) -> None:
        if self.record.exists():
            if not reuse:
                raise DassError(f"{self.path}: holds a run already; pass --overwrite or --resume")
        elif self.path.is_file() or any(not p.name.startswith(".") for p in self.path.glob("*")):
            raise DassError(f"{self.path}: exists and is no Two-Stream run; choose a new folder")

    def start(self, record: Record) -> None:
        self.checkpoint.unlink(missing_ok=True)
        write_json(self.record, {"format_version": _FORMAT_VERSION, **asdict(record)})

    def read_record(self) -> Record:
        if not self.record.is_file():
            raise DassError(f"{self.path}: not a Two-Stream run: it has no {self.record.name}")
        text = read_text(self.record)
        try:
            content = json.loads(text)
            if (version := content.pop("format_version")) == _FORMAT_VERSION:
                return pydantic.TypeAdapter(Record).validate_python(content)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DassError(f"{self.record}: damaged or not ours") from error
        raise DassError(f"{self.record}: has format version {version}; upgrade dass")

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        tensors = {
            f"{group}/{key}": tensor.cpu().contiguous()
            for group in _GROUPS
            for key, tensor in getattr(checkpoint, group).items()
        }
        content = safetensors.torch.save(tensors, {"step": str(checkpoint.step)})
        write_atomically(self.checkpoint, content)

    def read_checkpoint(self) -> Checkpoint:
        if not self.checkpoint.is_file():
            raise DassError(f"{self.checkpoint}: no such file; finish the run with --resume")
        groups: dict[str, dict[str, Tensor]] = {group: {} for group in _GROUPS}
        try:
            with safetensors.safe_open(self.checkpoint, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    group, _, key = name.partition("/")
                    groups[group][key] = file.get_tensor(name).clone()
                return Checkpoint(int(file.metadata()["step"]), **groups)
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise DassError(f"{self.checkpoint}: damaged or not ours: {error}") from error
