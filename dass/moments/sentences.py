"""The annotation files of Charades-STA, ActivityNet Captions and TACoS."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dass.data.readers import tables
from dass.data.readers.lines import split_lines
from dass.data.splits import bare_name
from dass.errors import DassError
from dass.files import read_text
from dass.moments.text import MAX_WORDS, words_of


class Sentence(NamedTuple):
    video: str
    text: str
    start: float
    end: float
    duration: float | None  # of the video, in seconds like the others


def read_sentences(path: Path) -> list[Sentence]:
    """As they are written, with their flaws."""
    read = _from_json if path.suffix.lower() == ".json" else _from_lines
    if not (found := list(read(path, read_text(path)))):
        raise DassError(f"{path}: has no sentences")
    return found


def _from_lines(path: Path, text: str) -> Iterator[Sentence]:
    for number, line in split_lines(text):
        where, (head, mark, sentence) = f"{path}, line {number}", line.partition("##")
        if not mark or len(cells := head.rsplit(maxsplit=2)) != 3:
            raise DassError(f"{where}: expected ID START END##sentence")
        start, end = (_number(cell, where) for cell in cells[1:])
        yield Sentence(bare_name(cells[0]), _text(sentence, where), start, end, None)


def _from_json(path: Path, text: str) -> Iterator[Sentence]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, n in Counter(key for key, _ in pairs).items() if n > 1]:
            raise ValueError(f"{repeated[0]!r} is there twice")
        return dict(pairs)

    try:
        content = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise DassError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise DassError(f"{path}: expected each video's id, with its timestamps and sentences")
    for video, entry in content.items():
        where = f"{path}, video {video}"
        match entry:
            case {"timestamps": list(spans), "sentences": list(sentences)}:
                pass
            case _:
                raise DassError(f"{where}: expected the lists timestamps and sentences")
        if len(spans) != len(sentences):
            raise DassError(f"{where}: has {len(spans)} timestamps and {len(sentences)} sentences")
        in_frames = "duration" not in entry
        if not in_frames and "num_frames" in entry:
            raise DassError(f"{where}: has duration and num_frames, so its times could be either")
        fps = _number(entry.get("fps"), f"{where}, fps (it has no duration)") if in_frames else 1.0
        length = _number(entry.get("num_frames" if in_frames else "duration"), f"{where}, length")
        if fps <= 0 or length <= 0:
            raise DassError(f"{where}: its length and rate must be positive")
        for span, sentence in zip(spans, sentences, strict=True):
            if not isinstance(span, list) or len(span) != 2:
                raise DassError(
                    f"{where}: a timestamp must be a start and an end, not {span!r:.40}"
                )
            start, end = (_number(time, where) / fps for time in span)
            yield Sentence(bare_name(video), _text(sentence, where), start, end, length / fps)


def _number(value: object, where: str) -> float:
    try:
        if math.isfinite(number := float(str(value))):
            return number
    except ValueError:
        pass
    raise DassError(f"{where}: expected a number, not {value!r:.40}")


def _text(value: object, where: str) -> str:
    if not isinstance(value, str) or len(words_of(value)) > MAX_WORDS:
        raise DassError(
            f"{where}: expected a sentence of up to {MAX_WORDS} words, not {value!r:.40}"
        )
    return value.strip()


def read_durations(paths: Sequence[str]) -> dict[str, float]:
    """From the columns id and length."""
    durations: dict[str, float] = {}
    for path in map(Path, paths):
        delimiter, line, video, length = _header(path)
        rows = [row for row in tables.read_rows(path, delimiter) if row.line > line and row[video]]
        commas = tables.has_decimal_commas([row[length] for row in rows], delimiter)
        for row in rows:
            where = f"{path}, line {row.line}"
            seconds = tables.parse_time(row[length], commas, where)
            if durations.setdefault(bare_name(row[video]).casefold(), seconds) != seconds:
                raise DassError(f"{where}: {row[video]} has another length already")
    return durations


def _header(path: Path) -> tuple[str, int, int, int]:
    for delimiter in tables.DELIMITERS:
        for row in tables.read_head(path, delimiter):
            header = tables.Header(row)
            video, length = header.find("id", "video"), header.find("length", "duration")
            if video is not None and length is not None:
                return delimiter, row.line, video, length
    raise DassError(f"{path}: has no header with the columns id and length")


def mended(path: Path, sentences: Sequence[Sentence]) -> tuple[list[Sentence], list[str]]:
    """Spans are cut to their videos, whose durations must be known. The notes count the flaws."""
    kept, flaws = [], Counter[str]()
    for each in sentences:
        start, end = max(each.start, 0), min(each.end, each.duration or 0)
        if each.start >= each.end:
            flaws["left out, as they do not end after they start"] += 1
        elif start >= end:
            flaws["left out, as they lie outside their video"] += 1
        elif not words_of(each.text):
            flaws["left out, as they have no words"] += 1
        else:
            kept.append(each._replace(start=start, end=end))
            flaws["cut to their video"] += (start, end) != (each.start, each.end)
    if not kept:
        raise DassError(f"{path}: has no sentence with a span inside its video")
    return kept, [
        f"{path.name}: {n} of {len(sentences)} spans {what}." for what, n in flaws.items() if n
    ]
