"""Reading text, and writing files whole or not at all."""

import json
import os
from pathlib import Path
from typing import Any

from dass.errors import DassError

LARGEST_TEXT_BYTES = 256 * 2**20


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > LARGEST_TEXT_BYTES:
            raise DassError(f"{path}: larger than the limit of {LARGEST_TEXT_BYTES >> 20} MB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DassError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise DassError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise DassError(f"{path}: cannot be written: {error.strerror}") from error


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def refuse_existing(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise DassError(f"{path}: already exists; choose another name or pass --overwrite")


def visible_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise DassError(f"{folder}: no such folder")
    return sorted(p for p in folder.iterdir() if p.is_file() and not p.name.startswith("."))
