import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from dass.metrics.scores import HEADLINE, OVERLAPS, PROTOCOLS, Scores


def scores_as_json(scores: Scores) -> dict[str, Any]:
    return {
        **dataclasses.asdict(scores),
        "overlaps": list(OVERLAPS),
        "last_segment_end": PROTOCOLS[scores.protocol],
    }


def scores_table(scores: Scores, title: str, notes: Sequence[str] = ()) -> Group:
    """The five scores in the papers' order, with the protocol under them."""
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
