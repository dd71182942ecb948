"""What a Two-Stream run stores beside its weights. docs/two-stream.md describes the format."""

from dataclasses import dataclass
from pathlib import Path

from dass.training.task_folder import TaskFolder
from dass.video.two_stream.config import Config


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


def run_folder(path: Path | str) -> TaskFolder[Record]:
    return TaskFolder(path, "two-stream", Record)
