"""A study as one HTML file, which has no script, loads nothing, and escapes all names."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dass.metrics.classes import class_scores, confusion
from dass.metrics.labelling import UNKNOWN, Labels, present_classes
from dass.metrics.scores import HEADINGS
from dass.metrics.segments import segments
from dass.report.colours import class_colours

if TYPE_CHECKING:
    from dass.study.summary import Model, Summary

_MAX_VIDEOS_OF_A_SPLIT, _MAX_CLASSES_IN_A_MATRIX, _TIMELINE_COLUMNS = 60, 60, 1500
_WIDTH, _HEIGHT = 440, 200


class Chart(NamedTuple):
    """A line chart in the SVG's units, with y pointing down."""

    lines: list[tuple[int, str]]  # a split, and the points of one of its runs
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def as_html(summary: Summary) -> str:
    import jinja2
    from matplotlib import colormaps
    from matplotlib.colors import to_hex

    colours, splits = class_colours(summary.classes), summary.protocol.splits
    source = resources.files("dass.study").joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source).render(
        summary=summary,
        headings=[HEADINGS[key] for key in summary.keys],
        colours=[to_hex(colours[name]) for name in summary.classes],
        split_colours={k: to_hex(colormaps["tab10"](n % 10)) for n, k in enumerate(splits)},
        details=[(model, _details(summary, model)) for model in summary.models],
        timelines={split: _timelines(summary, split) for split in splits},
        width=_WIDTH,
        height=_HEIGHT,
    )


def _details(summary: Summary, model: Model) -> dict[str, Any]:
    pairs = [(summary.truths[v], own) for run in model.runs for v, own in run.predictions.items()]
    probabilities = [own for run in model.runs for own in run.probabilities]
    scores = class_scores(pairs, len(summary.classes), summary.protocol.protocol, probabilities)
    shown = sorted(np.argsort(-scores.frames, kind="stable")[:_MAX_CLASSES_IN_A_MATRIX].tolist())
    shown = [] if summary.protocol.multi_label else shown
    shares = 100 * confusion(pairs, shown) / np.maximum(scores.frames[shown], 1)[:, None]
    weights = [(run.split, run.ltam_weights) for run in model.runs if run.ltam_weights]
    radius = len(weights[0][1]) // 2 if weights else 0
    return {
        "classes": scores,
        "seeds": len(summary.protocol.seeds),
        "shown": shown,
        "confusion": shares.tolist(),
        "losses": _chart([(run.split, run.losses) for run in model.runs], 1),
        "ltam": _chart(weights, -radius) if weights else None,
        "centre": np.mean([own[radius] for _, own in weights]) if weights else None,
        "uniform": 1 / (2 * radius + 1),
    }


def _chart(series: Sequence[tuple[int, Sequence[float]]], first_x: int) -> Chart:
    from matplotlib.ticker import MaxNLocator

    span = max(1, max(len(values) for _, values in series) - 1)
    levels = MaxNLocator(4).tick_values(0, max(1e-9, *(max(values) for _, values in series)))
    places = MaxNLocator(6, integer=True).tick_values(first_x, first_x + span)

    def y(value: float) -> float:
        return round(float(_HEIGHT * (1 - value / levels[-1])), 1)

    def x(position: float) -> float:
        return round(float(_WIDTH * (position - first_x) / span), 1)

    lines = [
        # Repeat the last point, so that a single epoch shows as a dot.
        (
            split,
            " ".join(
                f"{x(first_x + n)},{y(v)}"
                for n, v in [*enumerate(values), (len(values) - 1, values[-1])]
            ),
        )
        for split, values in series
    ]
    x_ticks = [(x(place), f"{place:g}") for place in places if 0 <= x(place) <= _WIDTH]
    return Chart(lines, x_ticks, [(y(level), f"{level:.3g}") for level in levels])


def _timelines(summary: Summary, split: int) -> dict[str, Any]:
    """Returns the true and predicted timelines of a split's videos, for each model's first seed."""
    firsts = {m.name: next(run for run in m.runs if run.split == split) for m in summary.models}
    names = list(next(iter(firsts.values())).predictions)
    videos = []
    for video in names[:_MAX_VIDEOS_OF_A_SPLIT]:
        truth = summary.truths[video]
        sources = [("truth", truth), *((n, run.predictions[video]) for n, run in firsts.items())]
        if truth.ndim == 1:
            rows = [(name, _accuracy(own, truth), _bars(own)) for name, own in sources]
        else:
            rows = [
                (
                    f"{summary.classes[k]}: {name}",
                    _accuracy(own[:, k], truth[:, k]),
                    _bars(np.where(own[:, k] == 1, k, UNKNOWN)),
                )
                for k in sorted({k for _, own in sources for k in present_classes(own)})
                for name, own in sources
            ]
        videos.append((video, len(truth), rows))
    return {"videos": videos, "count": len(names)}


def _accuracy(labels: Labels, truth: Labels) -> str:
    is_known = truth != UNKNOWN
    if np.may_share_memory(labels, truth) or not is_known.any():
        return ""
    return f"{100 * np.mean((labels == truth)[is_known]):.0f}%"


def _bars(labels: Labels) -> list[tuple[int, int, int]]:
    """Returns (class, start, end) of each segment, subsampled if a screen cannot show them all."""
    step = 1
    if np.count_nonzero(np.diff(labels)) > _TIMELINE_COLUMNS:
        step = -(-len(labels) // _TIMELINE_COLUMNS)
    runs = [run for run in segments(labels[::step].tolist()) if run.label != UNKNOWN]
    return [(label, step * start, min(step * end, len(labels))) for label, start, end in runs]
