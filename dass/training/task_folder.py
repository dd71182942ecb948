"""The run folder of a task other than segmentation. It differs only in its record."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

import pydantic

from dass.errors import DassError
from dass.files import locked, read_text, write_json
from dass.runs.folder import Checkpoint, RunFiles, other_task
from dass.runs.logs import LOG_FILE

# A dataclass whose field `config` is one too.
Record = TypeVar("Record")

_FORMAT_VERSION = 1
_FREE_ON_RESUME = ("epochs", "rounds")


class TaskFolder(RunFiles, Generic[Record]):
    def __init__(self, path: Path | str, task: str, kind: type[Record]) -> None:
        """`task` is the name of its commands."""
        super().__init__(path)
        self.task, self.adapter = task, pydantic.TypeAdapter(kind)

    def read_record(self) -> Record:
        if not self.record.is_file():
            raise DassError(f"{self.path}: not a run folder: it has no {self.record.name}")
        text = read_text(self.record)
        try:
            content = json.loads(text)
            version, task = content.pop("format_version"), content.pop("task", None)
            if task == self.task and version == _FORMAT_VERSION:
                return self.adapter.validate_python(content)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DassError(f"{self.record}: damaged or not ours") from error
        if task != self.task:
            raise other_task(self.path, task, self.task)
        raise DassError(f"{self.record}: has format version {version}; upgrade dass")

    @contextmanager
    def training(
        self, record: Record, *, resume: bool, overwrite: bool
    ) -> Iterator[Checkpoint | None]:
        """Holds the folder, and gives the checkpoint to go on from."""
        with locked(self.path):
            self.check_request(resume=resume, overwrite=overwrite)
            checkpoint, content = None, self.adapter.dump_python(record)
            if resume and self.checkpoint.exists():
                self.check_resumable(record)
                checkpoint = self.read_checkpoint()
            stale = [] if checkpoint else [self.checkpoint, self.logs / LOG_FILE]
            for path in (self.results, *stale):
                path.unlink(missing_ok=True)
            write_json(
                self.record, {"format_version": _FORMAT_VERSION, "task": self.task, **content}
            )
            yield checkpoint

    def check_resumable(self, record: Record) -> None:
        """Refuses the checkpoint of a run that began otherwise. Reads no tensor."""
        if not self.checkpoint.exists():
            return
        content, epochs_done = self.adapter.dump_python(record), self.epochs_trained()
        stored = self.adapter.dump_python(self.read_record())
        for name, before in stored.pop("config").items():
            if (now := content["config"][name]) != before and name not in _FREE_ON_RESUME:
                raise DassError(f"{self.record}: cannot resume with {name} {now}; it was {before}")
        if any(epochs_done > content["config"].get(name, epochs_done) for name in _FREE_ON_RESUME):
            raise DassError(f"{self.path}: has {epochs_done} epochs already, more than asked for")
        for name, before in stored.items():
            if content[name] != before and name != "source":
                what = name.replace("_", " ")
                raise DassError(f"{self.record}: cannot resume; the data has other {what}")
