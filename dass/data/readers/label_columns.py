"""Gives a label table's columns their roles, from its header."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from dass.data.classes import clean_name
from dass.data.options import FRAMES, SECONDS, ReadOptions
from dass.data.readers import clocks, tables
from dass.data.readers import label_values as values
from dass.data.readers.label_values import Times
from dass.data.readers.tables import LABEL_HEADINGS, Header, Row
from dass.errors import DassError

VIDEO_HEADINGS = ("video", "video id", "video name", "recording", "file", "file name", "filename")
_TRACK_HEADINGS = (
    *("tier", "tier name", "track", "rater", "annotator", "experimenter", "observer", "coder"),
    *("scorer", "subject", "animal", "individual"),
)
# Headings of a label column that could also name a class.
_ALSO_CLASSES = ("step", "gesture", "event", "action")
_PREDICTED = ["label", "start frame", "end frame", "confidence"]
_STARTS, _ENDS = ("start", "begin", "onset", "from"), ("end", "stop", "offset", "finish", "to")
_LENGTHS = ("duration", "dur", "length", "len")
_NOT_LENGTHS = {"confidence", "score", "probability", "id", "index", "class", "number"}
_EDGES = {*_STARTS, *_ENDS, "on", "off"}
_FILLERS = {*clocks.TIME_WORDS, *clocks.FILLER_WORDS, "ss"}
# The words that may accompany "start" in a heading, the units they mean, and the values' divisor.
_UNITS: list[tuple[set[str], str | None, float]] = [
    (clocks.FRAME_WORDS | clocks.INDEX_WORDS, FRAMES, 1),
    *((words, SECONDS, count) for count, words in clocks.UNIT_WORDS.items()),
    (clocks.TIME_WORDS - {"t"}, SECONDS, 1),
    (set(), None, 1),
]


@dataclass(frozen=True)
class Roles:
    """What a table's columns hold. It has either a `label` or `classes`."""

    times: Times | None
    label: int | None = None
    classes: dict[int, str] = field(default_factory=dict)
    video: int | None = None
    track: int | None = None
    track_kind: str = "tier"
    # A clock beside a column of frames, which gives their rate.
    clock: Times | None = None
    # Whether `dass predict` wrote the table, so that no option for other files applies to it.
    is_prediction: bool = False


def label_column(header: Header, options: ReadOptions) -> int | None:
    """Returns the column that --label-column names, or else the one with a usual heading."""
    named = [" ".join(tables.words(options.label_column))] if options.label_column else []
    return header.find(*named, *LABEL_HEADINGS)


def named_times(headings: Sequence[str]) -> list[Times]:
    """Returns the columns of times that the headings name, the best first."""
    # ELAN's headings spell their formats: "hh:mm:ss.ms" and "ss.msec" are both seconds.
    split = [set(re.sub(r"(hh mm )?ss (ms|msec)$", "s", h).split()) for h in headings]

    def find(names: Iterable[str], unit_words: set[str]) -> int | None:
        for name, (column, words) in itertools.product(names, enumerate(split)):
            rest = words - {name}
            if (
                (name in words or (not name and words))
                and rest <= unit_words | _FILLERS
                and bool(rest & unit_words) == bool(unit_words)
                and (unit_words or not rest)
            ):
                return column
        return None

    ranges, starts, instants = [], [], []
    for unit_words, units, divisor in _UNITS:
        start, end = find(_STARTS, unit_words), find(_ENDS, unit_words)
        last = find(_LENGTHS, unit_words) if end is None else end
        if last is None and units == SECONDS and divisor == 1 and find(_STARTS, set()) is None:
            # "Start (s)" may be followed by a bare "End" or "Duration".
            end = find(_ENDS, set())
            last = find(("duration",), set()) if end is None else end
        instant = find(
            [""], unit_words - {"index", "idx"} | ({"t"} if "time" in unit_words else set())
        )
        if last is not None and (first := instant if start is None else start) is not None:
            ranges.append(Times(first, last, end is None, units, divisor))
        elif start is not None:
            starts.append(Times(start, None, False, units, divisor, are_starts=True))
        elif instant is not None:
            instants.append(
                Times(instant, None, False, units, divisor, is_vague="time" in unit_words)
            )
    # An index, which pandas writes with no name, may count rows and not frames, so it comes last.
    names = ("", "index", "idx", "unnamed 0")
    index = [c for c, heading in enumerate(headings) if heading in names and (heading or c == 0)]
    return [
        *ranges,
        *starts,
        *instants,
        *(Times(c, units=FRAMES, is_vague=True) for c in index[:1]),
    ]


def find_video(
    header: Header,
    head: Sequence[Row],
    options: ReadOptions,
    is_video: Callable[[str], bool] | None,
) -> int | None:
    """Returns the column that names the videos, whatever its heading, or that has a usual one."""
    usual, label = header.find(*VIDEO_HEADINGS), label_column(header, options)
    named = " ".join(tables.words(options.video_column or ""))
    if named and (column := header.find(named)) is not None:
        return column
    others = [c for c in range(len(header.headings)) if c != label]
    if usual is not None and is_video and any(is_video(row[usual]) for row in head):
        return usual
    return usual if (found := values.video_column(head, others, is_video)) is None else found


def named_roles(
    header: Header,
    head: Sequence[Row],
    rows: Iterable[Row],
    video: int | None,
    options: ReadOptions,
) -> Roles:
    """Gives roles to the columns of a table with a header. `head` is the first of its `rows`."""
    headings, at = header.headings, header.row.location
    listed = ", ".join(cell[:40] for cell in map(clean_name, header.row.cells[:40]) if cell)
    label = label_column(header, options)
    is_prediction = headings[:3] + headings[-1:] == _PREDICTED
    named = " ".join(tables.words(options.label_column or ""))
    if named and named not in headings and not is_prediction:
        raise DassError(f"{at}: has no column {options.label_column!r}; its columns are: {listed}")
    # A class may be called "step" or "stop", so a column of 0 and 1 is not known by its heading.
    flags = values.flag_columns(range(len(headings)), head) if len(head) > 3 else set()
    hidden = {c for c in flags if " " not in headings[c]} if len(flags) > 1 else set()
    found = named_times(["?" if c in hidden else heading for c, heading in enumerate(headings)])
    found = [t for t in found if headings[t.start] or values.times_in(head, t.start) is not None]
    # Cholec80 also has files whose column of frames holds times.
    found = [
        t._replace(units=SECONDS, is_vague=False) if head and ":" in head[0][t.start] else t
        for t in found
    ]
    times = found[0] if found else None
    track = header.find(*_TRACK_HEADINGS)
    used = {video, *(column for each in found for column in each[:2])}
    rest = [c for c, cell in enumerate(header.row.cells) if c not in used and cell.strip()]
    if times and times.end is not None:
        rest = [c for c in rest if c == label or "duration" not in headings[c].split()]
    if track == label or track in used:
        track = None
    if times is None:
        guess = values.guess_times(head, [c for c in rest if c not in flags and c != label], 0)
        if guess and values.is_ordered(head, guess[0]):
            times, rest = guess[0], [c for c in rest if c not in guess[1]]
    rest = [c for c in rest if c != track or c in flags]
    classes: dict[int, str] = {}
    could_be_class = label is not None and len(rest) > 1 and headings[label] in _ALSO_CLASSES
    if not named and (label is None or could_be_class) and rest:
        # If one column could be the labels, the first rows may just not have reached class 2.
        looked_at = head if label is None and len(rest) > 1 else rows
        if values.flag_columns(rest, looked_at) == set(rest):
            label, classes = None, {c: clean_name(header.row[c]) for c in rest}
            track = None if track in classes else track
        elif label is None and len(rest) == 1 and times and values.holds_names(head, rest[0]):
            label = rest[0]
    if label is None and not classes:
        raise DassError(
            f"{at}: no column is known to hold the labels, and they are not all 0 or 1; pass "
            f"--label-column with one of: {listed}"
        )
    if times is None or times.end is None:
        _refuse_unused_ends(
            header, head, [c for c in rest if c != label and c not in classes], times
        )
        if times and options.units and headings[times.start] in ("time", "timestamp", "t"):
            times = times._replace(units=None)
    timed = (t for t in found if t.units == SECONDS and (t.end is None) == (found[0].end is None))
    clock = next(timed, None) if times and times.units == FRAMES and not is_prediction else None
    kind = "tier" if track is None else headings[track].split()[0]
    return Roles(times, label, classes, video, track, kind, clock, is_prediction)


def _refuse_unused_ends(
    header: Header, head: Sequence[Row], columns: Sequence[int], times: Times | None
) -> None:
    """Refuses a table whose rows were given one time each, if another column says when they end."""
    for column in columns:
        words, cells = set(header.headings[column].split()), {row[column].lower() for row in head}
        is_length = bool(words & {*_ENDS, "duration"}) or (
            times is not None and times.are_starts and not words & _NOT_LENGTHS
        )
        if (is_length and values.times_in(head, column)) or (len(cells) > 1 and cells <= _EDGES):
            raise DassError(
                f"{header.row.location}: the column {header.row[column]!r} may say when labels "
                "end; give each segment one row, with start_frame and end_frame, or start_seconds "
                "and end_seconds"
            )
