"""Writes one video's predicted segments to a file, in any of `FORMATS`."""

import html
import io
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from dass.data.annotations import ASK_FOR_FPS
from dass.data.options import BACKGROUND
from dass.data.readers.lines import quote
from dass.data.readers.tables import LABEL_HEADINGS
from dass.errors import DassError
from dass.files import read_text, replacing, write_atomically, write_json
from dass.metrics.labelling import Labelling, stretches
from dass.report.boris import as_boris_project
from dass.report.figures import PICTURES
from dass.report.tables import as_csv
from dass.report.timeline import write_timeline

# Each format's ending.
FORMATS = {
    name: f".{name}" for name in ("txt", "csv", "json", "eaf", "vtt", "boris", "npy", *PICTURES)
}
FORMATS |= {"probabilities": ".csv", "mstcn": ""}
OF_PROBABILITIES = ("npy", "probabilities")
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


def timed_segments(labels: Labelling, background: str = BACKGROUND) -> list[TimedSegment]:
    """A prediction's segments by their starts. Among tracks, `background` has the other frames."""
    values, chances, times = labels.values, labels.probabilities, labels.times
    assert chances is not None
    if labels.is_multi_label:
        names = [*labels.classes, background]
        tracks = [*(values == 1).T, ~(values == 1).any(1)]
        chances = np.column_stack([chances, 1 - chances.max(1)])
        runs = sorted((a, b, k) for k, own in enumerate(tracks) for a, b in stretches(own).tolist())
    else:
        edges = [*np.flatnonzero(np.diff(values, prepend=-1)).tolist(), len(values)]
        names, runs = (
            list(labels.classes),
            [(a, b, values[a]) for a, b in itertools.pairwise(edges)],
        )
    found = []
    for start, end, label in runs:
        first, last = (None, None) if times is None else times[[start, end]].tolist()
        own = chances[start:end, label] if chances.ndim == 2 else chances[start:end]
        found.append(
            TimedSegment(names[label], start, end, first, last, float(own.mean(dtype=float)))
        )
    return found


def check_format(
    path: Path, file_format: str, classes: Sequence[str], has_times: bool, is_multi_label: bool
) -> None:
    if file_format not in FORMATS:
        endings = ", ".join(dict.fromkeys(filter(None, FORMATS.values())))
        raise DassError(
            f"{path}: the name must end in {endings}; or pass --format with one of those, "
            "probabilities or mstcn"
        )
    if file_format == "mstcn" and is_multi_label:
        raise DassError(f"{path}: the mstcn format cannot hold classes that overlap")
    if file_format in ("eaf", "vtt", "boris") and not has_times:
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


def read_written_tracks(path: Path, classes: Sequence[str]) -> Labelling | None:
    """Reads a multi-label run's .txt file, or returns None unless it has just these classes."""
    header, _, body = read_text(path).partition("\n")
    if header != as_csv([["frame", *classes]]).rstrip("\r\n"):
        return None
    try:
        rows = np.loadtxt(io.StringIO(body), np.int64, delimiter=",", ndmin=2)
    except ValueError:
        return None
    return Labelling(classes, rows[:, 1:].astype(np.int8))


def write_prediction(
    path: Path,
    file_format: str,
    labels: Labelling,
    video: str,
    fps: float | None = None,
    background: str = BACKGROUND,
    media: Path | None = None,
) -> None:
    """`OF_PROBABILITIES` need those of every class. `media` is the video's file, if it is known."""
    assert labels.probabilities is not None
    if file_format in PICTURES:
        sources = {"prediction": {video: labels}}
        write_timeline(path, sources, classes=labels.classes, file_format=file_format)
    elif file_format == "npy":
        with replacing(path) as file:
            np.save(file, np.ascontiguousarray(labels.probabilities.T))
    elif file_format == "probabilities":
        _write_frames(path, labels.classes, labels.probabilities, "%.4f", labels.times)
    elif file_format == "txt" and labels.is_multi_label:
        _write_frames(path, labels.classes, labels.values, "%d", None)
    elif file_format == "boris":
        write_atomically(path, as_boris_project(labels, video, background, media))
    else:
        tiers = labels.classes if labels.is_multi_label else None
        write_segments(path, file_format, timed_segments(labels, background), video, fps, tiers)


def _write_frames(
    path: Path, classes: Sequence[str], values: Any, form: str, times: Any | None
) -> None:
    """A table with a row for each frame, and a column for each class."""
    places = {"frame": np.arange(len(values))} | ({} if times is None else {"seconds": times[:-1]})
    forms = ["%d", "%.4f"][: len(places)] + [form] * len(classes)
    with replacing(path) as file:
        file.write(as_csv([[*places, *classes]]).encode())
        np.savetxt(file, np.column_stack([*places.values(), values]), forms, ",", "\r\n")


def write_segments(
    path: Path,
    file_format: str,
    segments: Sequence[TimedSegment],
    video: str,
    fps: float | None,
    tiers: Sequence[str] | None = None,
) -> None:
    """With `tiers`, segments may overlap, and ELAN's file has a tier for each of these classes."""
    if file_format == "txt":
        write_labels(path, by_frame(segments))
    elif file_format == "mstcn":
        # As MS-TCN writes its results, and as its forks' scoring scripts read them.
        labels = " ".join(map(quote, by_frame(segments)))
        write_atomically(path, f"### Frame level recognition: ###\n{labels}")
    elif file_format == "csv":
        rows = [_fields(segment) for segment in segments]
        write_atomically(path, as_csv([list(rows[0]), *(list(row.values()) for row in rows)]))
    elif file_format == "json":
        content = {"video": video, "frames": max(s.end_frame for s in segments), "fps": fps}
        write_json(path, content | {"segments": [_fields(segment) for segment in segments]})
    else:
        if lost := len(segments) - len(list(_in_milliseconds(segments))):
            warnings.warn(
                f"{path}: leaves out {lost} of the segments, which last under a millisecond; csv "
                "keeps them",
                stacklevel=1,
            )
        write_atomically(
            path, _as_elan(segments, tiers) if file_format == "eaf" else _as_webvtt(segments)
        )


def _fields(segment: TimedSegment) -> dict[str, Any]:
    known = {name: value for name, value in segment._asdict().items() if value is not None}
    return {name: round(v, 3) if isinstance(v, float) else v for name, v in known.items()}


def _in_milliseconds(segments: Sequence[TimedSegment]) -> Iterator[tuple[int, int, TimedSegment]]:
    """Skips segments that round to 0 ms, which neither ELAN nor WebVTT can hold."""
    for segment in segments:
        start, end = (round(1000 * (time or 0)) for time in segment[3:5])
        if start < end:
            yield start, end, segment


def _as_elan(segments: Sequence[TimedSegment], tiers: Sequence[str] | None) -> bytes:
    from pympi import Elan

    document = Elan.Eaf(author="dass")
    document.remove_tier("default")
    for name in tiers or ("label", "confidence"):
        document.add_tier(name)
    for start, end, segment in _in_milliseconds(segments):
        if tiers is None:
            document.add_annotation("label", start, end, segment.label)
            document.add_annotation("confidence", start, end, f"{segment.confidence:.3f}")
        elif segment.label in tiers:
            document.add_annotation(segment.label, start, end, segment.label)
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
