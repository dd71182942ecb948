"""Scores as JSON and as tables for a terminal, and rows as CSV."""

import csv
import dataclasses
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from dass.errors import DassError
from dass.files import refuse_existing, write_atomically
from dass.metrics.comparison import Comparison
from dass.metrics.scores import HEADINGS, PROTOCOLS
from dass.metrics.segments import OVERLAPS

# A terminal shows the worst of longer lists.
_MAX_ROWS = 30
_ONLY_IN_FILES = {("Class", "f1_10"), ("Class", "f1_25")}


def scores_as_json(compared: Comparison) -> dict[str, Any]:
    def without_nan(rows: Mapping[str, Mapping[str, float]]) -> dict[str, Any]:
        return {
            n: {k: None if math.isnan(v) else v for k, v in own.items()} for n, own in rows.items()
        }

    return {
        **dataclasses.asdict(compared.scores),
        "overlaps": list(OVERLAPS),
        "last_segment_end": PROTOCOLS[compared.protocol],
        "by_class": without_nan(compared.by_class),
        "by_video": without_nan(compared.by_video),
    }


def scores_table(compared: Comparison, title: str, notes: Sequence[str] = ()) -> Group:
    """The scores of each class and video, and then those of all, with the protocol under them."""
    figures = {HEADINGS[key]: value for key, value in compared.scores.headline().items()}
    how = f"Background classes: {', '.join(compared.background) or 'none'}."
    protocol = (
        f"Videos: {compared.scores.videos}. "
        f"{how if 'Edit' in figures else 'Each score is a mean over the classes.'} The last "
        f"segment ends at {PROTOCOLS[compared.protocol]} (protocol {compared.protocol})."
    )
    details = [_rows_table("Class", compared.by_class), _rows_table("Video", compared.by_video)]
    return Group(*details, figures_table(figures, title, [protocol, *notes]))


def _rows_table(kind: str, rows: Mapping[str, Mapping[str, float]]) -> Table:
    worst = set(
        sorted(rows, key=lambda name: np.nan_to_num(rows[name]["f1_50"], nan=100))[:_MAX_ROWS]
    )
    heading = kind if len(worst) == len(rows) else f"{kind} (the worst {len(worst)} of {len(rows)})"
    keys = [key for key in next(iter(rows.values()), ()) if (kind, key) not in _ONLY_IN_FILES]
    cells = ([name, *(own[key] for key in keys)] for name, own in rows.items() if name in worst)
    return plain_table([heading, *(HEADINGS[key] for key in keys)], cells)


def plain_table(headings: Sequence[str], rows: Iterable[Sequence[Any]], digits: int = 1) -> Table:
    """The first column has names, and the others numbers."""

    def shown(cell: Any) -> Text:
        if cell is None or isinstance(cell, float):
            return Text("–" if cell is None or math.isnan(cell) else f"{cell:.{digits}f}")
        return Text(cell if isinstance(cell, str) else f"{cell:,}")

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for number, heading in enumerate(headings):
        table.add_column(Text(heading), justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(shown, row))
    return table


def figures_table(figures: Mapping[str, float], title: str, notes: Sequence[str]) -> Group:
    table = Table(box=box.ROUNDED)
    for heading in figures:
        table.add_column(heading, justify="right")
    table.add_row(*(f"{value:.1f}" for value in figures.values()))
    lines = (Text(line, "yellow" if line.startswith("Warning") else "dim") for line in notes)
    return Group(Text(title, "bold"), table, *lines)


def check_table(path: Path | None, overwrite: bool, source: Path | None) -> None:
    if path is not None:
        if path.suffix.lower() != ".csv":
            raise DassError(f"{path}: the name must end in .csv")
        refuse_existing(path, overwrite, source)


def write_table(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """The rows' keys are the header. None is an empty cell."""
    cells = ([round(v, 4) if isinstance(v, float) else v for v in row.values()] for row in rows)
    write_atomically(path, as_csv([list(rows[0]), *cells]))


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in rows)
    return text.getvalue()


def _as_text(cell: object) -> object:
    """Puts ' before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell
