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
    duration: float | None  # the video's length; like start and end, in seconds


def read_sentences(path: Path) -> list[Sentence]:
    """Reads the sentences as they are written. `clean_spans` then handles the bad spans."""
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
            raise ValueError(f"{repeated[0]!r} appears twice")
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
            raise DassError(
                f"{where}: has both duration and num_frames, so the unit of its times is unclear"
            )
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
    """Reads each video's length in seconds, from the columns id and length."""
    durations: dict[str, float] = {}
    for path in map(Path, paths):
        if (found := tables.find_table(path, _duration_columns)) is None:
            raise DassError(f"{path}: has no header with the columns id and length")
        table, (video, length) = found
        rows = [row for row in table.rows() if row[video]]
        commas = tables.has_decimal_commas([row[length] for row in rows], table.delimiter)
        for row in rows:
            seconds = tables.parse_time(row[length], commas, row.location)
            if durations.setdefault(bare_name(row[video]).casefold(), seconds) != seconds:
                raise DassError(f"{row.location}: {row[video]} is listed with two lengths")
    return durations


def _duration_columns(header: tables.Header) -> tuple[int, int] | None:
    video, length = header.find("id", "video"), header.find("length", "duration")
    return None if video is None or length is None else (video, length)


def clean_spans(path: Path, sentences: Sequence[Sentence]) -> tuple[list[Sentence], list[str]]:
    """Clips spans to their videos' known durations and drops bad ones. The notes count both."""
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
