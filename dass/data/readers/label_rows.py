"""Places a label table's rows in time: as segments, as evenly spaced samples, or as starts."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dass.data.annotations import Annotation, choose_tracks, from_frame_labels
from dass.data.classes import clean_name
from dass.data.options import FRAMES, INCLUSIVE, SECONDS, ReadOptions
from dass.data.readers import clocks, tables
from dass.data.readers.headerless import Body
from dass.data.readers.label_columns import Roles
from dass.data.readers.label_instants import Entry, read_instants
from dass.data.readers.label_values import FLAGS, Times, flag
from dass.data.readers.lines import loosen
from dass.data.readers.tables import Row
from dass.data.spans import JOINT, MAX_FAULTS, UNSURE, Span, refuse_all
from dass.errors import DassError

POINTS_NOTE = "Labels of a single instant have no duration, and are left out."
_UNANNOTATED = ("-1", "-1.0", "−1")
_IMAGE = re.compile(r"(?:.*\D)?(\d{1,9})\.(?:jpe?g|png|bmp|tiff?)", re.IGNORECASE)


def read_body(path: Path, body: Body, roles: Roles, options: ReadOptions) -> dict[str, Annotation]:
    """Returns the labels of each video that the rows name, or of "" if they name none."""
    times = _choose_times(body, roles, options)
    parse, name = _time_parser(body, times), functools.cache(clean_name)
    wanted = {track.casefold() for track in options.tracks or ()}
    videos: dict[str, list[Entry]] = defaultdict(list)
    tracks: dict[str, list[Span]] = {}
    spellings: dict[str, str] = {}
    faults: list[str] = []
    notes: list[str] = []
    for row in body.rows():
        track = "" if roles.track is None else name(row[roles.track])
        if track not in tracks:
            track = spellings.setdefault(loosen(track), track)
        if track not in tracks:
            tracks[track] = [Span("", 0, 0, f"line {row.line}")]
        if wanted and roles.track is not None and track.casefold() not in wanted:
            continue
        try:
            start, end = parse(row)
            label = _flagged(row, roles) if roles.label is None else name(row[roles.label])
            label = (
                UNSURE if roles.label is not None and row[roles.label] in _UNANNOTATED else label
            )
            label = label or track * (roles.track_kind == "tier")
            if not label and start < end and not roles.classes:
                raise DassError(f"{row.location}: has no label")
            entry = Entry(start, end, row.line, label, track)
            videos["" if roles.video is None else row[roles.video]].append(entry)
        except DassError as error:
            # R writes NA for the end and the label of an event that was never finished.
            if _is_unfinished(row, roles, times):
                notes.append(f"{row.location}: has neither an end nor a label, and is left out.")
                continue
            faults.append(str(error))
            if len(faults) > MAX_FAULTS:
                break
    refuse_all(path, faults, "faulty rows")
    if wanted and roles.track is not None:
        choose_tracks(path, tracks, options, roles.track_kind)
    if times and times.units is None:
        # A fraction or a clock time means seconds. 12.0 does not: it may be a frame as a float.
        entries = itertools.chain.from_iterable(videos.values())
        is_clock = any(":" in row[times.start] for row in body.head)
        if is_clock or any(e.start % 1 or e.end % 1 or clocks.unix_unit(e.start) for e in entries):
            times = times._replace(units=SECONDS)
    found = {
        video: _annotation(path, entries, times, roles, options)
        for video, entries in (videos or {"": []}).items()
    }
    return {video: replace(own, notes=own.notes + notes) for video, own in found.items()}


def _is_unfinished(row: Row, roles: Roles, times: Times | None) -> bool:
    columns = (roles.label, times.end if times else None)
    return all(own is not None and row[own].casefold() in tables.MISSING - {""} for own in columns)


def _choose_times(body: Body, roles: Roles, options: ReadOptions) -> Times | None:
    """Prefers a clock to frame numbers if it shows that they are not the features' frames."""
    if not (roles.clock and roles.times and options.fps and body.head):
        return roles.times
    try:
        frames, seconds = (_time_covered(body, each) for each in (roles.times, roles.clock))
    except DassError:
        return roles.times
    # Segments may include their ends, and their times may be rounded to seconds.
    slack = 1 if roles.times.end is None else len(body.head) + options.fps + 0.02 * frames
    differs = seconds > 0 and abs(frames - seconds * options.fps) > slack + 0.01 * frames
    return roles.clock if differs else roles.times


def _time_covered(body: Body, times: Times) -> float:
    """How long the first rows last together."""
    rows = list(map(_time_parser(body, times), body.head))
    return rows[-1][0] - rows[0][0] if times.end is None else sum(b - a for a, b in rows)


def _time_parser(body: Body, times: Times | None) -> Callable[[Row], tuple[float, float]]:
    """Returns a function that gives a row's start and end, which are equal if it has one time."""
    if times is None:
        return lambda row: (0, 0)
    cells = [row[column] for row in body.head for column in times[:2] if column is not None]
    commas = tables.has_decimal_commas(cells, body.delimiter)
    calendar = clocks.Calendar()

    def number(row: Row, column: int) -> float:
        cell = row[column]
        if cell.isascii() and cell.isdigit() and len(cell) < 20:
            value = float(cell)
        elif times.units != FRAMES and clocks.has_date(cell):
            return calendar.seconds(cell[:400]) or 0
        elif times.units == FRAMES and (image := _IMAGE.fullmatch(cell)):
            return float(image[1])
        else:
            is_decimal = "," in cell and tables.has_decimal_commas(
                [*cells[:9], cell], body.delimiter
            )
            value = tables.parse_time(cell[:400], commas or is_decimal, row.location)
        if times.units == FRAMES and value % 1:
            raise DassError(f"{row.location}: frame numbers must be whole numbers")
        if times.units == FRAMES or times.divisor != 1:
            return value / times.divisor
        return value / (clocks.unix_unit(value) or 1)

    def parse(row: Row) -> tuple[float, float]:
        start = number(row, times.start)
        if times.end is None:
            return start, start
        return start, number(row, times.end) + start * times.end_is_duration

    return parse


def _flagged(row: Row, roles: Roles) -> str:
    """Joins the classes that a row of 0 and 1 has, and those that it marks as not annotated."""
    labels = []
    for column, name in roles.classes.items():
        if (cell := flag(row[column])) not in FLAGS:
            raise DassError(f"{row.location}: expected 0 or 1 for {name!r}, not {cell[:40]!r}")
        if FLAGS[cell] is not False:
            labels.append(name if FLAGS[cell] else UNSURE + name)
    return JOINT.join(labels)


def _annotation(
    path: Path, entries: list[Entry], times: Times | None, roles: Roles, options: ReadOptions
) -> Annotation:
    ordered = sorted(entries)
    # Raters may share out a video between them, but tiers describe different things.
    if not options.tracks and (
        roles.track_kind == "tier"
        or any(
            a.track != b.track and (b.start < a.end or a.start == b.start)
            for a, b in itertools.pairwise(ordered)
        )
    ):
        firsts = {e.track: e for e in reversed(entries)}.values()
        tracks = {e.track: [e.span(e.end)] for e in sorted(firsts, key=lambda e: e.line)}
        choose_tracks(path, tracks, options, roles.track_kind)
    if times is None or (not entries and times.end is None):
        return from_frame_labels(path, ((entry.line, entry.label) for entry in entries))
    if times.end is None:
        return read_instants(path, entries, times, options)
    lasting = [e for e in entries if e.start != e.end or times.units != SECONDS]
    if entries and not lasting:
        raise DassError(
            f"{path}, line {entries[0].line}: every label ends where it starts; if each lasts "
            "until the next, remove the column of ends"
        )
    exact = True if roles.is_prediction else False if times.is_guess else None
    if times.end_is_duration and not times.is_guess and options.units in (None, INCLUSIVE):
        exact = True
    spans = [e.span(e.end) for e in lasting if e.label or not roles.classes]
    notes = [POINTS_NOTE] * (len(lasting) < len(entries))
    return Annotation(path, spans, times.units, notes=notes, exact=exact)
