"""BORIS's two exports: tabular events (a row for each start and stop) and aggregated events."""

from collections import defaultdict

from dass.data.annotations import ASK_FOR_FPS, Annotation, Span, choose_tracks
from dass.data.classes import clean_name
from dass.data.options import SECONDS, ReadOptions
from dass.data.readers import tables
from dass.data.readers.lines import loosen
from dass.data.readers.tables import Header, Row, Table
from dass.errors import DassError

_NO_SUBJECT = "No focal subject"


def is_header(header: Header) -> bool:
    return all(
        header.find(*names) is not None
        for names in (("behavior",), ("status", "behavior type"), ("time", "start s"))
    )


def read_events(table: Table, rows: list[Row], options: ReadOptions) -> Annotation:
    """Reads the rows of one observation."""
    header = table.header

    def cell(row: Row, *names: str) -> str:
        column = header.find(*names)
        return "" if column is None else row[column]

    times = [cell(row, name) for row in rows for name in ("time", "start s", "stop s")]
    commas = tables.has_decimal_commas(times, table.delimiter)

    def time(row: Row, name: str) -> float:
        return tables.parse_time(cell(row, name), commas, row.location)

    # Older versions describe the observation above the header.
    offsets = [(r, r[1]) for r in table.above if tables.words(r[0]) == ("time", "offset", "s")]
    for row, offset in offsets + [(row, cell(row, "time offset s")) for row in rows[:1]]:
        if tables.as_number(offset):
            raise DassError(
                f"{row.location}: has a time offset of {offset} s, so its times may not "
                "count from the first frame; export it with an offset of 0"
            )

    modifiers = [c for c, heading in enumerate(header.headings) if heading.startswith("modifier")]
    subjects: dict[str, list[Span]] = defaultdict(list)
    started: dict[tuple[str, ...], Row] = {}
    points = 0
    for row in rows:
        subject, label = cell(row, "subject") or _NO_SUBJECT, clean_name(cell(row, "behavior"))
        kind, at = cell(row, "status", "behavior type").upper(), row.location
        key = tuple(map(loosen, (subject, label, *(row[column] for column in modifiers))))
        if not label:
            raise DassError(f"{at}: the Behavior cell is empty")
        if kind == "POINT":
            points += 1
        elif kind == "STATE":
            span = Span(label, time(row, "start s"), time(row, "stop s"), f"line {row.line}")
            subjects[subject].append(span)
        elif kind == "START" and key not in started:
            started[key] = row
        elif kind == "START":
            raise DassError(f"{started[key].location}: {label!r} starts, and never stops")
        elif kind == "STOP" and key in started:
            first = started.pop(key)
            span = Span(label, time(first, "time"), time(row, "time"), f"line {first.line}")
            subjects[subject].append(span)
        elif kind == "STOP":
            raise DassError(f"{at}: {label!r} stops, but never started")
        else:
            raise DassError(f"{at}: expected START, STOP, STATE or POINT, not {kind[:40]!r}")
    for row in started.values():
        raise DassError(f"{row.location}: {cell(row, 'behavior')!r} starts, and never stops")

    fps, seconds = None, None
    if rows:
        # Several media files give several numbers in one cell, and a live observation gives NA.
        fps = tables.as_number(cell(rows[0], "fps", "fps frame s"))
        seconds = tables.as_number(cell(rows[0], "media duration s"))
        if fps and header.find("media duration s") is None:
            seconds = tables.as_number(cell(rows[0], "total length"))
        if options.fps is None and not (fps and seconds):
            raise DassError(
                f"{rows[0].location}: does not give a single frame rate and duration; {ASK_FOR_FPS}"
            )
    spans = choose_tracks(table.path, subjects, options, "subject")
    notes = ["BORIS's point events have no duration, and are left out."] if points else []
    return Annotation(table.path, spans, SECONDS, fps=fps, seconds=seconds, notes=notes)
