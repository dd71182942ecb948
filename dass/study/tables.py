"""A study's table and its protocol, as terminal output, CSV, JSON and LaTeX."""

from __future__ import annotations

import dataclasses
import json
import re
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from dass.metrics.scores import HEADINGS
from dass.report.tables import as_csv as rows_as_csv

if TYPE_CHECKING:
    from dass.study.summary import Spread, Summary

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "±": r"$\pm$",
}


def for_terminal(summary: Summary) -> Group:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    table.add_column("Model", overflow="fold")
    for key in summary.keys:
        table.add_column(HEADINGS[key], justify="right", no_wrap=True)
    for model in summary.models:
        table.add_row(Text(model.name), *map(str, model.scores().values()))
    lines = (_protocol(summary), *summary.notes)
    return Group(Text(summary.data, "bold"), table, *(Text(line, "dim") for line in lines))


def _protocol(summary: Summary) -> str:
    epochs = ", ".join(f"{model.name} {model.epochs}" for model in summary.models)
    return f"{summary.protocol} Epochs trained: {epochs}."


def as_csv(summary: Summary) -> str:
    statements = summary.protocol.statements()
    figures = [f"{key}_{part}" for key in summary.keys for part in ("mean", "std")]
    topics = [topic.lower().replace(" ", "_") for topic in statements]
    rows: list[list[Any]] = [["model", *figures, "epochs_trained", "data", *topics]]
    for model in summary.models:
        values = [v if v is None else round(v, 4) for s in model.scores().values() for v in s]
        rows.append([model.name, *values, model.epochs, summary.data, *statements.values()])
    return rows_as_csv(rows)


def as_json(summary: Summary) -> str:
    def spreads(scores: dict[str, Spread]) -> dict[str, Any]:
        return {key: spread._asdict() for key, spread in scores.items()}

    models = {
        model.name: {
            **spreads(model.scores()),
            "epochs_trained": model.epochs,
            "splits": {split: spreads(model.scores(split)) for split in summary.protocol.splits},
            "runs": [
                {"split": run.split, "seed": run.seed, "epoch": run.epoch, **run.scores}
                for run in model.runs
            ],
        }
        for model in summary.models
    }
    protocol = dataclasses.asdict(summary.protocol) | {"in_words": str(summary.protocol)}
    content = {"data": summary.data, "protocol": protocol, "models": models, "notes": summary.notes}
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def as_latex(summary: Summary) -> str:
    """Returns a LaTeX table, which needs the booktabs package."""

    def row(*cells: object) -> str:
        return "    " + " & ".join(_escaped(str(cell)) for cell in cells) + r" \\"

    lines = [
        r"\begin{table}",
        r"  \centering",
        rf"  \caption{{{_escaped(f'{summary.data}. {_protocol(summary)}')}}}",
        r"  \begin{tabular}{lccccc}",
        r"    \toprule",
        row("Model", *map(HEADINGS.get, summary.keys)),
        r"    \midrule",
        *(row(model.name, *model.scores().values()) for model in summary.models),
        r"    \bottomrule",
        r"  \end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in re.sub(r"\s+", " ", text))
