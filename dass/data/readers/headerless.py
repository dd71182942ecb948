"""Tables of labels without a header: ranges, or a frame or a time, with a label on each line."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dass.data.options import SECONDS, ReadOptions
from dass.data.readers import label_values as values
from dass.data.readers import tables
from dass.data.readers.label_columns import Roles
from dass.data.readers.label_values import TIME, is_time
from dass.data.readers.lines import unquote
from dass.data.readers.tables import Row
from dass.errors import DassError
from dass.files import opened_text

# Spaces part the times from each other and from the label, which may have spaces of its own.
_DASHED = re.compile(rf'"?({TIME}) *[-–] *({TIME})"?[\s,;]+(.+)')
_SPACED = (
    re.compile(rf"({TIME})\s+({TIME})\s+(.+)"),
    re.compile(rf"({TIME})\s+(.+)"),
    re.compile(rf"(.*?\S)\s({TIME})\s+({TIME})"),
)
_MAX_TITLE_ROWS = 10


class Body(NamedTuple):
    """A table's rows of data."""

    delimiter: str
    head: list[Row]  # the first of them
    rows: Callable[[], Iterator[Row]]


def spaced_rows(path: Path, split: Callable[[str], list[str]]) -> Iterator[Row]:
    """Yields the lines that are not empty, as rows."""
    with opened_text(path) as file:
        for number, line in enumerate(file, start=1):
            if text := " ".join(line.split()).strip(" ,;"):
                yield Row(path, number, split(text))


def _without_remarks(rows: Iterable[Row]) -> Iterator[Row]:
    """Skips comments, and the lines on which Audacity gives a label's frequencies."""
    return (row for row in rows if not row.is_comment and not row[0].startswith("\\"))


def are_varied(rows: Sequence[Row]) -> bool:
    """Whether the rows differ, as times make them do. One label a frame repeats itself."""
    distinct = len({tuple(row.cells) for row in rows})
    return 2 * distinct > len(rows) or distinct >= 64


def _match(pattern: re.Pattern[str], text: str) -> list[str]:
    found = pattern.fullmatch(text)
    return [unquote(cell) for cell in found.groups()] if found else [text]


def _bodies(path: Path) -> Iterator[Body]:
    """Yields each way to split the file under which most of its rows have a time and more."""
    ways: list[tuple[str, Callable[..., Iterator[Row]]]] = [
        ("-", partial(spaced_rows, path, partial(_match, _DASHED))),
        *((each, partial(tables.read_rows, path, each)) for each in tables.DELIMITERS),
        ("  ", partial(spaced_rows, path, str.split)),
        *((" ", partial(spaced_rows, path, partial(_match, each))) for each in _SPACED),
    ]
    for delimiter, read in ways:
        lenient = read(strict=False) if delimiter in tables.DELIMITERS else read()
        head = list(itertools.islice(_without_remarks(lenient), tables.MAX_HEAD_ROWS))
        fits = [len(row.cells) > 1 and any(is_time(c.strip()) for c in row.cells) for row in head]
        titles = fits.index(True) if any(fits[:_MAX_TITLE_ROWS]) else len(head)
        while titles and _is_faulty(head[titles - 1], head[titles:]):
            titles -= 1
        if sum(fits) <= 0.6 * (len(head) - titles) or 2 * titles > len(head) + 4:
            continue
        head = head[titles:]
        if delimiter == "  " and not _are_columns(head):
            continue

        def rows(read: Callable[[], Iterator[Row]] = read, skip: int = titles) -> Iterator[Row]:
            return itertools.islice(_without_remarks(read()), skip, None)

        yield Body(delimiter, head, rows)


def _is_faulty(row: Row, below: Sequence[Row]) -> bool:
    """Whether a row without a time is a faulty row of data, which must not pass for a title."""
    text, last = row[0], row[len(row.cells) - 1]
    labels = {each[len(each.cells) - 1] for each in below} - {""}
    return text[:1].isdigit() or last in labels or any(last.endswith(f" {x}") for x in labels)


def _are_columns(head: Sequence[Row]) -> bool:
    """Whether every space parts two columns: all are numbers, or the last is a score."""
    width = len(head[0].cells)
    return all(len(row.cells) == width for row in head) and (
        values.has_fractions(head, width - 1)
        or all(tables.is_number(cell) for row in head for cell in row.cells)
    )


def find_headerless(
    path: Path, options: ReadOptions, is_video: Callable[[str], bool] | None
) -> tuple[Body, Roles] | None:
    """Returns the file's rows and roles, or None if it is not a table."""
    refusal = None
    for body in _bodies(path):
        head, width = body.head, max(len(row.cells) for row in body.head)
        filled = [c for c in range(width) if any(row[c] for row in head)]
        flags = values.flag_columns(filled, head)
        if (
            len(flags) > 1
            and flags >= set(filled[1:])
            and len(head) > 3
            and (filled[0] in flags or values.counts_rows(head, filled[0]))
        ):
            raise DassError(
                f"{head[0].location}: has columns of 0 and 1; add a header that names their classes"
            )
        if not are_varied(head):
            return None
        try:
            if roles := _roles(body, filled, options, is_video):
                return body, roles
        except DassError as error:
            refusal = refusal or error
            if body.delimiter != " ":
                break
    if refusal:
        raise refusal
    return None


def _roles(
    body: Body, filled: list[int], options: ReadOptions, is_video: Callable[[str], bool] | None
) -> Roles | None:
    head, at = body.head, body.head[0].location
    chosen = options.label_column or ""
    label = int(chosen) - 1 if re.fullmatch(r"[1-9]\d{0,4}", chosen) else None
    guess = values.guess_times(head, [c for c in filled if c != label], int(label is None))
    if guess is None:
        return None
    times, used = guess
    rest = [c for c in filled if c not in used]
    numbers = [c for c in rest if c != label and values.times_in(head, c) is not None]
    if times.end is None and numbers and not values.counts_rows(head, times.start):
        # With other numbers beside it, a time may be a start with a length, or with an end only.
        starts, others = (values.times_in(head, c) or [] for c in (times.start, numbers[0]))
        is_end = len(set(others)) == len(others) and all(map(float.__lt__, starts, others))
        if len(rest) > 1 or is_end:
            raise DassError(
                f"{at}: has no header, and its columns are not a start, an end and a label; add "
                "a header such as start_seconds,duration,label"
            )
    if len(rest) > 1:
        # Scores and row numbers are not labels.
        rest = [c for c in rest if not values.has_fractions(head, c)]
        rest = [c for c in rest if c > times.start or not values.counts_rows(head, c)]
    video = values.video_column(head, (c for c in rest if c != label and len(rest) > 1), is_video)
    files = [c for c in rest if all(row[c].lower().endswith(".eaf") for row in head)]
    video = files[0] if files and video is None else video
    rest = [c for c in rest if c != video and c not in files]
    before, after = [c for c in rest if c < times.start], [c for c in rest if c > times.start]
    # ELAN's export has a tier and a participant, who is often nobody, before the times.
    is_elan = body.delimiter == "\t" and times.end is not None and before[:1] == [0]
    is_elan = is_elan and times.start == 2 and 1 not in filled
    if label is None and len(after) != 1 and not (len(rest) == 1 or (is_elan and not after)):
        shown = ", ".join(f"{c + 1} ({head[0][c][:20]!r})" for c in rest[:12])
        raise DassError(
            f"{at}: has no header, and several columns could be the labels; pass --label-column "
            f"with the number of one: {shown}"
        )
    label = (after or before)[0] if label is None else label
    track = before[0] if before and (before[0] != label or is_elan) else None
    cells = [row[c] for row in head for c in (times.start, times.end) if c is not None]
    if is_elan and all(map(str.isdigit, cells)):
        times = times._replace(units=SECONDS, divisor=1000)
    elif times.end is not None and (
        is_elan or all(re.fullmatch(r"\d+[.,]\d{6}", c) for c in cells)
    ):
        # Audacity gives seconds to six places, even when they are whole.
        times = times._replace(units=SECONDS)
    return Roles(times, label, video=video, track=track)
