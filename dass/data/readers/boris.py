"""BORIS's projects and its two exports: tabular events and aggregated events.

All three hold the times that BORIS stored: those of player 1, whose files play one after another,
plus the observation's time offset.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from dass.data.annotations import ASK_FOR_FPS, Annotation, choose_tracks
from dass.data.classes import clean_name
from dass.data.options import SECONDS, ReadOptions
from dass.data.readers import tables
from dass.data.readers.documents import expecting, finite
from dass.data.readers.lines import loosen
from dass.data.readers.tables import Header, Row, Table
from dass.data.spans import Span
from dass.errors import DassError

_NO_SUBJECT = "No focal subject"


class _Event(NamedTuple):
    kind: str  # START, STOP, POINT, or STATE for one that has both its times
    subject: str
    key: tuple[str, ...]  # what a start has in common with its stop
    span: Span


class _Media(NamedTuple):
    name: str
    start: float  # on player 1's clock
    seconds: float | None
    fps: float | None


def is_header(header: Header) -> bool:
    return all(
        header.find(*names) is not None
        for names in (("behavior",), ("status", "behavior type"), ("time", "start s"))
    )


def read_export(table: Table, options: ReadOptions) -> dict[str, Annotation]:
    column = table.header.find("observation id")
    observations: dict[str, list[Row]] = defaultdict(list)
    for row in table.rows():
        observations["" if column is None else row[column]].append(row)
    # Older versions describe the observation above the header.
    above = {tables.words(row[0]): row[1] for row in table.above}
    found = (
        _exported(table, name or above.get(("observation", "id"), ""), rows, options)
        for name, rows in observations.items()
    )
    return _by_video(table.path, found) or {"": Annotation(table.path, [], SECONDS)}


def _exported(
    table: Table, name: str, rows: list[Row], options: ReadOptions
) -> dict[str, Annotation]:
    """Reads the rows of one observation."""
    header, first = table.header, rows[0]

    def cell(row: Row, *names: str) -> str:
        column = header.find(*names)
        return "" if column is None else row[column]

    times = [cell(row, name) for row in rows for name in ("time", "start s", "stop s")]
    commas = tables.has_decimal_commas(times, table.delimiter)

    def time(row: Row, text: str) -> float:
        # A negative offset makes negative times.
        sign = -1 if text.startswith(("-", "−")) else 1
        return sign * tables.parse_time(text[sign < 0 :][:400], commas, row.location)

    offsets = [(r, r[1]) for r in table.above if tables.words(r[0]) == ("time", "offset", "s")]
    offsets += [(row, cell(row, "time offset s")) for row in rows]
    row, text = next(
        (each for each in offsets if each[1].lower() not in tables.MISSING), (first, "0")
    )
    offset = tables.as_number(text)
    offset = time(row, text) if offset is None else offset
    chosen = " ".join(tables.words(options.label_column or ""))
    if chosen and chosen not in header.headings:
        raise DassError(f"{header.row.location}: has no column {options.label_column!r}")
    modifiers = [c for c, heading in enumerate(header.headings) if heading.startswith("modifier")]
    events = []
    for row in rows:
        kind, at = cell(row, "status", "behavior type").upper(), row.location
        if not (label := clean_name(cell(row, chosen or "behavior"))):
            raise DassError(f"{at}: the {options.label_column or 'Behavior'} cell is empty")
        if kind not in ("START", "STOP", "STATE", "POINT"):
            raise DassError(f"{at}: expected START, STOP, STATE or POINT, not {kind[:40]!r}")
        names = ("start s", "stop s") if kind == "STATE" else ("time", "time")
        start, end = (0 if kind == "POINT" else time(row, cell(row, each)) for each in names)
        key = tuple(map(loosen, (cell(row, "behavior"), *(row[column] for column in modifiers))))
        span = Span(label, start, end, f"line {row.line}")
        events.append(_Event(kind, cell(row, "subject"), key, span))

    # Several players are parted by |, and a player's files by ;. A live observation has NA.
    durations = cell(first, "media duration s")
    if header.find("media duration s") is None and tables.as_number(
        cell(first, "fps", "fps frame s")
    ):
        durations = cell(first, "total length")
    sources = re.sub(
        r"(?i)player #\d+: ?", "", cell(first, "source", "media file path", "media file")
    )
    cells = (sources, durations, cell(first, "fps", "fps frame s"))
    names_, lengths, rates = ([own.split(";") for own in each.split("|")] for each in cells)
    players = [[_Media(sources, 0, None, None)]]
    if list(map(len, names_)) == list(map(len, lengths)) == list(map(len, rates)):
        players = [
            _playlist(files, map(tables.as_number, own), map(tables.as_number, fps), 0)
            for files, own, fps in zip(names_, lengths, rates, strict=True)
        ]
    if options.fps is None and not all(media.fps and media.seconds for media in players[0]):
        raise DassError(
            f"{first.location}: does not give a single frame rate and duration; {ASK_FOR_FPS}"
        )
    notes = ["BORIS does not export the offsets between players; its .boris project has them."]
    whole = _pair(table.path, events, offset, options)
    return _split(name, replace(whole, notes=whole.notes + notes * (len(players) > 1)), players)


def read_project(
    path: Path, project: dict[str, Any], options: ReadOptions
) -> dict[str, Annotation]:
    """Reads each observation that has events."""
    with expecting(path, "BORIS project"):
        kinds = {each["code"]: each["type"] for each in project["behaviors_conf"].values()}
        coded = {name: each for name, each in project["observations"].items() if each["events"]}
        if not coded:
            raise DassError(f"{path}: none of its observations has events")
        return _by_video(path, (_stored(path, *each, kinds, options) for each in coded.items()))


def _stored(
    path: Path, name: str, observation: dict[str, Any], kinds: dict[str, str], options: ReadOptions
) -> dict[str, Annotation]:
    if observation.get("type") == "IMAGES":
        raise DassError(f"{path}, observation {name!r}: is of pictures, which have no frame rate")
    events, running = [], set[tuple[str, ...]]()
    numbered = sorted(enumerate(observation["events"], start=1), key=lambda e: finite(e[1][0]))
    for number, (time, subject, code, modifier, *_) in numbered:
        where = f"observation {name!r}, event {number}"
        if code not in kinds:
            raise DassError(f"{path}, {where}: {code!r} is not in the project's ethogram")
        # A project stores no starts and stops: a state's events take turns.
        running ^= {key := (subject, code, str(modifier))}
        kind = (
            ("START" if key in running else "STOP") if "STATE" in kinds[code].upper() else "POINT"
        )
        events.append(
            _Event(kind, subject, key, Span(clean_name(code), finite(time), finite(time), where))
        )
    info, players = observation.get("media_info") or {}, []
    for player, files in sorted((observation.get("file") or {}).items()):
        if files:
            lengths, rates = (
                [finite(info.get(k, {}).get(f, 0)) for f in files] for k in ("length", "fps")
            )
            delay = finite(info.get("offset", {}).get(player, 0)) * (player != "1")
            players.append(_playlist(files, lengths, rates, delay))
    whole = _pair(path, events, finite(observation.get("time offset", 0)), options)
    return _split(name, whole, players or [[_Media("", 0, None, None)]])


def _playlist(
    files: Iterable[str],
    lengths: Iterable[float | None],
    rates: Iterable[float | None],
    start: float,
) -> list[_Media]:
    found = []
    for name, *numbers in zip(files, lengths, rates, strict=True):
        seconds, fps = (number if number and 0 < number < 1e9 else None for number in numbers)
        found.append(_Media(name.strip(), start, seconds, fps))
        start += seconds or 0
    return found


def _pair(path: Path, events: Iterable[_Event], offset: float, options: ReadOptions) -> Annotation:
    """Joins each start to its stop, and takes the offset from their times."""
    subjects: dict[str, list[Span]] = defaultdict(list)
    started: dict[tuple[str, ...], Span] = {}
    notes = []
    for kind, subject, own, span in events:
        key, at = (loosen(subject), *own), f"{path}, {span.where}"
        if kind == "POINT":
            notes = ["BORIS's point events have no duration, and are left out."]
        elif kind == "START" and key in started:
            break
        elif kind == "START":
            started[key] = span
        elif kind == "STOP" and key not in started:
            raise DassError(f"{at}: {span.label!r} stops, but never started")
        else:
            first = started.pop(key) if kind == "STOP" else span
            start, end = round(first.start - offset, 6), round(span.end - offset, 6)
            if start < -0.001:
                raise DassError(
                    f"{path}, {first.where}: is at {first.start:g} s, before the video starts at "
                    f"the time offset of {offset:g} s"
                )
            subjects[subject or _NO_SUBJECT].append(first._replace(start=max(start, 0), end=end))
    else:
        key = next(iter(started), ())
    if started:
        raise DassError(
            f"{path}, {started[key].where}: {started[key].label!r} starts, and never stops"
        )
    return Annotation(path, choose_tracks(path, subjects, options, "subject"), SECONDS, notes=notes)


def _split(name: str, whole: Annotation, players: Sequence[list[_Media]]) -> dict[str, Annotation]:
    """Returns an observation's labels under its name and, if it has several files, under each."""
    first, every = players[0], list(itertools.chain.from_iterable(players))
    if not all(media.seconds for media in every):
        return {name: replace(whole, media=every[0].name * (len(every) == 1))}
    rates = {media.fps for media in first}
    seconds = sum(media.seconds or 0 for media in first)
    whole = replace(whole, fps=rates.pop() if len(rates) == 1 else None, seconds=seconds)
    if len(every) == 1:
        return {name: replace(whole, media=every[0].name)}
    whole, parts = replace(whole, part_of=name or first[0].name), {}
    for media in every:
        length = media.seconds or 0
        moved = (
            span._replace(
                start=max(span.start - media.start, 0), end=min(span.end - media.start, length)
            )
            for span in whole.spans
        )
        spans = [span for span in moved if span.end - span.start > 1e-6]
        parts[media.name] = replace(whole, spans=spans, fps=media.fps, seconds=length)
    for span in whole.spans:
        if span.end < span.start or span.start > max(m.start + (m.seconds or 0) for m in every):
            raise DassError(f"{whole.path}, {span.where}: {span.label!r} is in none of the media")
    stems = {loosen(PureWindowsPath(file).stem) for file in parts}
    return parts if loosen(name) in stems else {name: whole} | parts


def _by_video(path: Path, observations: Iterable[dict[str, Annotation]]) -> dict[str, Annotation]:
    found: dict[str, Annotation] = {}
    for own in observations:
        for name in own.keys() & found.keys():
            # A file may open several observations, as a lead-in does.
            if own[name].spans and found[name].spans:
                raise DassError(f"{path}: {name!r} is labelled twice; keep one set of labels")
        found |= {name: each for name, each in own.items() if each.spans or name not in found}
    return found
