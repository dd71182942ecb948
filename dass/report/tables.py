"""Scores as JSON and as tables for a terminal, and rows as CSV."""

import csv
import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from dass.metrics.scores import HEADLINE, PROTOCOLS, Scores
from dass.metrics.segments import OVERLAPS


def scores_as_json(scores: Scores) -> dict[str, Any]:
    return {
        **dataclasses.asdict(scores),
        "overlaps": list(OVERLAPS),
        "last_segment_end": PROTOCOLS[scores.protocol],
    }


def scores_table(scores: Scores, title: str, notes: Sequence[str] = ()) -> Group:
    """Returns a table of the five scores in the papers' order, with the protocol under it."""
    figures = dict(zip(HEADLINE.values(), scores.headline().values(), strict=True))
    background = ", ".join(map(str, scores.background)) or "none"
    protocol = (
        f"Videos: {scores.videos}. Background classes: {background}. The last segment ends at "
        f"{PROTOCOLS[scores.protocol]} (protocol {scores.protocol})."
    )
    return figures_table(figures, title, [protocol, *notes])


def figures_table(figures: Mapping[str, float], title: str, notes: Sequence[str]) -> Group:
    table = Table(box=box.ROUNDED)
    for heading in figures:
        table.add_column(heading, justify="right")
    table.add_row(*(f"{value:.1f}" for value in figures.values()))
    return Group(Text(title, "bold"), table, *(Text(line, "dim") for line in notes))


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in rows)
    return text.getvalue()


def _as_text(cell: object) -> object:
    """Puts ' before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell
