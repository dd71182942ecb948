"""Writes one video's predicted segments to a file, in any of `FORMATS`."""

import html
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from dass.data.annotations import ASK_FOR_FPS
from dass.data.readers.lines import quote
from dass.data.readers.tables import LABEL_HEADINGS
from dass.errors import DassError
from dass.files import read_text, write_atomically, write_json
from dass.report.tables import as_csv
from dass.report.timeline import write_timeline

FORMATS = ("txt", "csv", "json", "eaf", "vtt", "png", "mstcn")
# A line with a delimiter or two numbers, or that a number and more start, could be a table's row.
_LIKE_A_ROW = re.compile(r"[,;|\t]|^[-+.]?\d+\W|\W\d+\W+\d")


class TimedSegment(NamedTuple):
    label: str
    start_frame: int
    end_frame: int  # exclusive
    start_seconds: float | None
    end_seconds: float | None
    # The label's mean probability over the segment's frames.
    confidence: float


def check_format(path: Path, file_format: str, classes: Sequence[str], has_times: bool) -> None:
    if file_format not in FORMATS:
        endings = ", ".join(f".{name}" for name in FORMATS[:-1])
        raise DassError(
            f"{path}: the name must end in {endings}; or pass --format with one of those or mstcn"
        )
    if file_format in ("eaf", "vtt") and not has_times:
        raise DassError(f"{path}: this format needs times in seconds; {ASK_FOR_FPS}")
    for name in classes:
        if file_format == "mstcn" and len(name.split()) != 1:
            raise DassError(f"{path}: the mstcn format cannot hold the space in the class {name!r}")


def by_frame(segments: Sequence[TimedSegment]) -> list[str]:
    """Returns a label for each frame."""
    return [s.label for s in segments for _ in range(s.start_frame, s.end_frame)]


def write_labels(path: Path, labels: Sequence[str]) -> None:
    write_atomically(path, "\n".join(_as_lines(labels)) + "\n")


def _as_line(name: str) -> str:
    return '"' + name.replace('"', '""') + '"' if _LIKE_A_ROW.search(name) else quote(name)


def _as_lines(labels: Sequence[str]) -> list[str]:
    """Returns a line for each frame, below a header if an early line would be taken for one."""
    lines = {name: _as_line(name) for name in set(labels)}
    header = []
    if any(name.casefold() in LABEL_HEADINGS and labels.count(name) == 1 for name in labels[:3]):
        header = [name for name in LABEL_HEADINGS if name not in lines][:1]
    return header + [lines[name] for name in labels]


def read_written_labels(path: Path, classes: Iterable[str]) -> list[str] | None:
    """Returns the labels that `write_labels` wrote, or None unless they are all of these classes.

    Knowing the classes, it also reads the files of version 0.5.0, which quoted no name.
    """
    if path.suffix.lower() != ".txt" or not (text := read_text(path)).endswith("\n"):
        return None
    lines = text.split("\n")[:-1]
    names = {name: name for name in classes}
    names |= {_as_line(name): name for name in names}
    labels = [names[line] for line in lines[1:] if line in names]
    if len(labels) < len(lines) - 1:
        return None
    if lines[0] in LABEL_HEADINGS and _as_lines(labels) == lines:
        return labels
    return [names[lines[0]], *labels] if lines[0] in names else None


def write_segments(
    path: Path,
    file_format: str,
    segments: Sequence[TimedSegment],
    video: str,
    fps: float | None,
    classes: Sequence[str] = (),
) -> None:
    if file_format == "txt":
        write_labels(path, by_frame(segments))
    elif file_format == "mstcn":
        # As MS-TCN writes its results, and as its forks' scoring scripts read them.
        labels = " ".join(map(quote, by_frame(segments)))
        write_atomically(path, f"### Frame level recognition: ###\n{labels}")
    elif file_format == "png":
        write_timeline(path, {video: by_frame(segments)}, classes=classes)
    elif file_format == "csv":
        rows = [_fields(segment) for segment in segments]
        write_atomically(path, as_csv([list(rows[0]), *(list(row.values()) for row in rows)]))
    elif file_format == "json":
        content = {"video": video, "frames": segments[-1].end_frame, "fps": fps}
        write_json(path, content | {"segments": [_fields(segment) for segment in segments]})
    else:
        if lost := len(segments) - len(list(_in_milliseconds(segments))):
            warnings.warn(
                f"{path}: leaves out {lost} of the segments, which last under a millisecond; csv "
                "keeps them",
                stacklevel=1,
            )
        write_atomically(path, _as_elan(segments) if file_format == "eaf" else _as_webvtt(segments))


def _fields(segment: TimedSegment) -> dict[str, Any]:
    known = {name: value for name, value in segment._asdict().items() if value is not None}
    return {name: round(v, 3) if isinstance(v, float) else v for name, v in known.items()}


def _in_milliseconds(segments: Sequence[TimedSegment]) -> Iterator[tuple[int, int, TimedSegment]]:
    """Skips segments that round to 0 ms, which neither ELAN nor WebVTT can hold."""
    for segment in segments:
        start, end = (round(1000 * (time or 0)) for time in segment[3:5])
        if start < end:
            yield start, end, segment


def _as_elan(segments: Sequence[TimedSegment]) -> bytes:
    from pympi import Elan

    document = Elan.Eaf(author="dass")
    document.remove_tier("default")
    document.add_tier("label")
    document.add_tier("confidence")
    for start, end, segment in _in_milliseconds(segments):
        document.add_annotation("label", start, end, segment.label)
        document.add_annotation("confidence", start, end, f"{segment.confidence:.3f}")
    # pympi's own writer is not atomic, and renames an existing file.
    content: bytes = ElementTree.tostring(
        Elan.to_adocument(document), "UTF-8", xml_declaration=True
    )
    return content


def _as_webvtt(segments: Sequence[TimedSegment]) -> str:
    def clock(ms: int) -> str:
        return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}.{ms % 1000:03}"

    cues = ["WEBVTT\n"]
    for start, end, segment in _in_milliseconds(segments):
        text = f"{html.escape(segment.label, quote=False)} ({segment.confidence:.0%})"
        cues.append(f"{clock(start)} --> {clock(end)}\n{text}\n")
    return "\n".join(cues)
