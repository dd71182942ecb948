"""What a study's folder already holds: study.json, and the rows of earlier commands."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic

from dass.errors import DassError, one_line
from dass.files import read_text, write_json
from dass.runs.config import TrainConfig, check_version
from dass.runs.record import RunRecord, SegmentationFolder
from dass.runs.resume import as_requested

MARKER = "study.json"
# Version 1, from release 0.5.0, does not state its version.
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Stored:
    """The content of study.json. Rows, splits and seeds join it once they are in the tables."""

    rows: list[str] = field(default_factory=list)
    splits: list[int] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)
    # The videos in use that were placed in generated splits after those were made.
    additions: list[str] = field(default_factory=list)

    def write(self, out: Path) -> None:
        write_json(out / MARKER, {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)})


def run_folder(out: Path, name: str, split: int, seed: int) -> SegmentationFolder:
    return SegmentationFolder(out / "runs" / name / f"split{split}" / f"seed{seed}")


def any_run(out: Path) -> RunRecord | None:
    found = min(out.glob("runs/*/split*/seed*/checkpoint.safetensors"), default=None)
    return SegmentationFolder(found.parent).read_record() if found else None


def read_study(out: Path) -> Stored | None:
    """Returns None for a new or empty folder."""
    if not (path := out / MARKER).exists():
        if out.is_file() or any(out.glob("[!.]*")):
            raise DassError(f"{out}: exists and is not a study; choose a new or empty folder")
        return None
    text = read_text(path)
    try:
        content = json.loads(text)
        check_version(version := content.pop("format_version", 1), FORMAT_VERSION, path)
        return pydantic.TypeAdapter(Stored).validate_python(
            _migrated(content, out) if version == 1 else content
        )
    except DassError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, StopIteration) as error:
        raise DassError(f"{path}: damaged, or not written by dass: {one_line(error)}") from error


def _migrated(content: dict[str, Any], out: Path) -> dict[str, Any]:
    """Version 1 holds the last command's request, whether or not its runs finished."""
    first = next(iter(content["models"].values()))["seed"]
    grid = Stored([], content["splits"], list(range(first, first + content["seeds"])))
    rows = [name for name in content["models"] if _is_complete(out, name, grid)]
    return vars(dataclasses.replace(grid, rows=rows) if rows else Stored())


def _is_complete(out: Path, name: str, stored: Stored) -> bool:
    runs = [run_folder(out, name, split, seed) for split in stored.splits for seed in stored.seeds]
    return bool(runs) and all(run.results.exists() for run in runs)


def earlier_rows(
    out: Path, stored: Stored, named: Iterable[str]
) -> tuple[dict[str, TrainConfig], list[str]]:
    """Returns the settings of the rows that a command does not name, and the unfinished models."""
    rows, unfinished, skipped = {}, [], {name.casefold() for name in named}
    for folder in sorted((out / "runs").glob("*")):
        records = sorted(folder.glob("split*/seed*/run.json"))
        if not records or folder.name.casefold() in skipped:
            continue
        if folder.name in stored.rows or _is_complete(out, folder.name, stored):
            own = [run_folder(out, folder.name, k, s) for k in stored.splits for s in stored.seeds]
            runs = [run for run in own if run.record.exists()]
            runs = runs or [SegmentationFolder(records[0].parent)]
            rows[folder.name] = as_requested([run.read_record() for run in runs])
        else:
            unfinished.append(folder.name)
    return rows, unfinished
