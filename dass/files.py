"""Reading text, and writing files whole or not at all."""

import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import filelock

from dass.errors import DassError

MAX_TEXT_BYTES = 256 * 2**20
TABLE_SUFFIXES = (".csv", ".tsv")

# Outputs that `refuse_existing` has passed, and that must still be absent when they are written.
_found_absent: set[Path] = set()


def names_a_table(text: str | None) -> bool:
    """For a setting that takes either a table's path or something else."""
    return text is not None and text.lower().endswith(TABLE_SUFFIXES)


def check_text_size(path: Path, largest: int | None = None) -> None:
    largest = largest or MAX_TEXT_BYTES
    try:
        if path.stat().st_size > largest:
            raise DassError(f"{path}: larger than the limit of {largest >> 20} MB")
    except OSError as error:
        raise DassError(f"{path}: {error.strerror}") from error


@contextmanager
def opened_text(path: Path, largest: int | None = None) -> Iterator[TextIO]:
    check_text_size(path, largest)
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise DassError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise DassError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def read_text(path: Path) -> str:
    with opened_text(path) as file:
        return file.read()


@contextmanager
def replacing(path: Path, stale: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """Writes a temporary file, which replaces `path` only if the block raises no error.

    The `stale` files are removed once the new one is safely on disk, so a full disk costs nothing.
    """
    # A name of its own, so that two commands with one output never write into one file.
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    must_be_new = path.absolute() in _found_absent
    _found_absent.discard(path.absolute())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if must_be_new and path.exists():
                kept = partial.replace(path.with_stem(f"{path.stem}-{partial.suffixes[-2][1:]}"))
                raise DassError(f"{path}: another command wrote it first; this result is in {kept}")
            for other in stale:
                other.unlink(missing_ok=True)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise DassError(f"{path}: cannot be written: {error.strerror}") from error


def write_atomically(path: Path, content: bytes | str, stale: Iterable[Path] = ()) -> None:
    with replacing(path, stale) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: Any, stale: Iterable[Path] = ()) -> None:
    write_atomically(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n", stale)


@contextmanager
def locked(folder: Path, work: str = "training") -> Iterator[None]:
    """Makes the folder, and keeps other processes out of it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout as error:
        raise DassError(f"{folder}: another process is {work} into it") from error
    with lock:
        # A process that was killed here may have left these.
        for partial in folder.glob(".*.partial"):
            partial.unlink(missing_ok=True)
        yield


def refuse_existing(path: Path, overwrite: bool, source: Path | None = None) -> None:
    """Refuses an output that exists. `overwrite` allows that, unless it is the `source` itself."""
    if source and path.exists() and source.exists() and path.samefile(source):
        raise DassError(f"{path}: is the input itself; choose another --out")
    if path.exists() and not overwrite:
        raise DassError(f"{path}: already exists; choose another name or pass --overwrite")
    (_found_absent.discard if overwrite else _found_absent.add)(path.absolute())


def visible_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise DassError(f"{folder}: no such folder")
    return sorted(p for p in folder.iterdir() if p.is_file() and not p.name.startswith("."))
