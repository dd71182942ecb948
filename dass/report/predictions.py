"""One video's predicted labels as a file."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from dass.errors import DassError
from dass.files import write_atomically
from dass.metrics.segments import segments
from dass.report.timeline import write_timeline

FORMATS = (".txt", ".csv", ".png")


def check_format(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise DassError(f"{path}: the name must end in {', '.join(FORMATS)}")


def write_prediction(path: Path, labels: Sequence[str], fps: float | None = None) -> None:
    check_format(path)
    if path.suffix.lower() == ".txt":
        write_atomically(path, "".join(f"{label}\n" for label in labels))
    elif path.suffix.lower() == ".csv":
        write_atomically(path, _segments_as_csv(labels, fps))
    else:
        write_timeline(path, {path.stem: labels})


def check_single_words(classes: Sequence[str], path: Path) -> None:
    for name in classes:
        if len(name.split()) != 1:
            raise DassError(f"{path}: the mstcn format cannot hold the space in the class {name!r}")


def write_recognition(path: Path, labels: Sequence[str]) -> None:
    """As MS-TCN writes its results, and as its forks' scoring scripts read them."""
    write_atomically(path, "### Frame level recognition: ###\n" + " ".join(labels))


def _segments_as_csv(labels: Sequence[str], fps: float | None) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(
        ["label", "start_frame", "end_frame", *(["start_seconds", "end_seconds"] if fps else [])]
    )
    for label, start, end in segments(labels):
        times = [f"{start / fps:.3f}", f"{end / fps:.3f}"] if fps else []
        writer.writerow([_as_spreadsheet_text(str(label)), start, end, *times])
    return text.getvalue()


def _as_spreadsheet_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
