"""The run folder that every task writes. docs/runs.md describes the format."""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import pydantic
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from dass.devices import choose_device, exclusive_generators
from dass.errors import DassError, one_line
from dass.files import read_text, write_atomically, write_json
from dass.runs.config import check_version
from dass.runs.logs import LOG_FILE

IMAGES = "images"
_COMMANDS: dict[object, str] = {None: "dass train", IMAGES: "dass federate on images"}
_GROUPS = ("model", "optimizer", "normalization", "chosen", "average")


@dataclass(frozen=True)
class Checkpoint:
    losses: list[float]  # the mean loss of each finished epoch
    model: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    # Each channel's `mean` and `deviation`, if the features are standardised.
    normalization: dict[str, Tensor] = field(default_factory=dict)
    # If scores choose the epoch: the best epoch's weights, and every epoch's five scores.
    chosen: dict[str, Tensor] = field(default_factory=dict)
    scores: list[dict[str, float]] = field(default_factory=list)
    average: dict[str, Tensor] = field(default_factory=dict)  # the averaged weights, if kept


@dataclass(frozen=True)
class BaseRecord:
    """What run.json holds: the settings, and a description of the data. Each task has its own."""

    TASK: ClassVar[str | None]  # None for segmentation
    FORMAT_VERSION: ClassVar[int] = 1
    # The setting that counts the epochs, if one does. A resumed run may raise it.
    LENGTH: ClassVar[str | None] = None

    config: Any

    @classmethod
    def migrated(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        """The content of a run.json of that version, in today's format."""
        return content

    @property
    def planned_epochs(self) -> int | None:
        return getattr(self.config, self.LENGTH) if self.LENGTH else None

    def notes(self, epochs_trained: int) -> list[str]:
        """What a reader of the run's results should know."""
        planned = self.planned_epochs or 0
        stopped = f"Training stopped after {epochs_trained} of {planned} {self.LENGTH}."
        return [stopped] if epochs_trained < planned else []

    def fixed_settings(self) -> dict[str, Any]:
        """The settings that a resumed run must keep."""
        return {name: value for name, value in self.config.as_dict().items() if name != self.LENGTH}

    def changed_data(self, stored: Self) -> list[str]:
        """The fields that differ from the stored run's. `source` has paths, which may change."""
        names = (name for name in vars(self) if name not in ("config", "source"))
        return [name for name in names if getattr(self, name) != getattr(stored, name)]


R = TypeVar("R", bound=BaseRecord)
N = TypeVar("N", bound=nn.Module)


class RunFolder(Generic[R]):
    def __init__(self, path: Path | str, kind: type[R]) -> None:
        self.path, self.kind = Path(path), kind
        self.record = self.path / "run.json"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.results = self.path / "results.json"
        self.logs = self.path / "tensorboard"

    def check_request(self, *, resume: bool, overwrite: bool) -> None:
        """Training may go into a new or empty folder or, when asked, into an earlier run's."""
        if resume and overwrite:
            raise DassError("pass --resume or --overwrite, not both")
        if self.record.exists():
            if not (resume or overwrite):
                raise DassError(
                    f"{self.path}: holds a run already; choose another folder, pass --overwrite, "
                    "or train on with --resume"
                )
            self.read_record()
        elif self.path.is_file() or any(not p.name.startswith(".") for p in self.path.glob("*")):
            raise DassError(f"{self.path}: exists and is not a run; choose a new or empty folder")

    def outputs(self) -> list[Path]:
        """The files that are written once training has finished."""
        return [self.results]

    def start(self, record: R, *, keep_checkpoint: bool) -> None:
        """Writes the record. A resumed run keeps its results until it has a newer checkpoint."""
        stale = [] if keep_checkpoint else [*self.outputs(), self.checkpoint, self.logs / LOG_FILE]
        header = {"format_version": record.FORMAT_VERSION, "task": record.TASK}
        content = _adapter(self.kind).dump_python(record)
        write_json(
            self.record, {key: value for key, value in header.items() if value} | content, stale
        )

    def finish(self, results: dict[str, Any]) -> None:
        """Writes results.json, which marks the run as finished."""
        earlier = set(self.outputs())
        write_json(self.results, results)
        for path in earlier - set(self.outputs()):
            path.unlink(missing_ok=True)

    def resumable_record(self) -> R | None:
        """The record, if the run has a checkpoint to go on from."""
        return self.read_record() if self.checkpoint.exists() else None

    def read_record(self) -> R:
        if not self.record.is_file():
            raise DassError(f"{self.path}: not a run folder: it has no {self.record.name}")
        text = read_text(self.record)
        with _parsing(self.record):
            content = json.loads(text)
            version, task = content.pop("format_version"), content.pop("task", None)
        if task != self.kind.TASK:
            maker, needed = (_COMMANDS.get(n, f"dass {n} train") for n in (task, self.kind.TASK))
            raise DassError(f"{self.path}: is a run of {maker}, but this needs a run of {needed}")
        check_version(version, self.kind.FORMAT_VERSION, self.record)
        with _parsing(self.record):
            record: R = _adapter(self.kind).validate_python(self.kind.migrated(content, version))
        return record

    def read_results(self) -> dict[str, Any] | None:
        """None unless the run is finished."""
        if not self.results.exists():
            return None
        with _parsing(self.results):
            return dict(json.loads(read_text(self.results)))

    def finished_results(self) -> dict[str, Any]:
        """For a task whose run cannot be used before it is finished."""
        self.read_record()
        if (results := self.read_results()) is None:
            raise DassError(f"{self.path}: training has not finished; repeat it with --resume")
        return results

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
        write_atomically(self.checkpoint, safetensors.torch.save(tensors, metadata), self.outputs())

    def epochs_trained(self) -> int:
        return len(self.read_checkpoint(with_tensors=False).losses)

    def read_checkpoint(self, *, with_tensors: bool = True) -> Checkpoint:
        if not self.checkpoint.is_file():
            raise DassError(f"{self.checkpoint}: no such file; the run has not finished an epoch")
        groups: dict[str, dict[str, Tensor]] = {group: {} for group in _GROUPS}
        with _parsing(self.checkpoint), safetensors.safe_open(self.checkpoint, "pt") as file:
            for name in file.keys() if with_tensors else ():
                group, _, key = name.partition("/")
                # A copy, or the file would stay mapped while training replaces it.
                groups[group][key] = file.get_tensor(name).clone()
            metadata = file.metadata()
            scores = json.loads(metadata.get("scores", "[]"))
            return Checkpoint(json.loads(metadata["losses"]), **groups, scores=scores)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Wraps the loading of the checkpoint's tensors, to name the files if they do not fit."""
        try:
            yield
        except (RuntimeError, KeyError) as error:
            raise DassError(
                f"{self.checkpoint}: does not fit the model in {self.record}"
            ) from error

    def load(
        self, build: Callable[[R], N], device: str | torch.device | None
    ) -> tuple[N, R, Checkpoint]:
        """Builds the network with the weights that predict, in evaluation mode on `device`."""
        record, checkpoint = self.read_record(), self.read_checkpoint()
        with exclusive_generators():
            network = build(record)
        with self.restoring():
            network.load_state_dict(checkpoint.chosen or checkpoint.average or checkpoint.model)
        return network.to(choose_device(device)).eval(), record, checkpoint


_adapter: Callable[[type], pydantic.TypeAdapter[Any]] = functools.cache(pydantic.TypeAdapter)


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DassError(f"{path}: damaged, or not written by dass: {one_line(error)}") from error


def is_image_run(run: Path) -> bool:
    try:
        return bool(json.loads(read_text(run / "run.json"))["task"] == IMAGES)
    except (ValueError, KeyError, TypeError):
        # Opening it as a run of segmentation then says what is wrong.
        return False
