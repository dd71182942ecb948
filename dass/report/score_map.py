"""A picture of every candidate span's score, by its start and end."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dass.report.figures import write_figure


def write_score_map(
    path: Path,
    spans: NDArray[np.int64],
    scores: NDArray[np.float32],
    edges: NDArray[np.float64],
    unit: str,
    title: str,
    marked: Sequence[tuple[float, float]] = (),
) -> None:
    """`spans` count clips, which lie between the `edges`. The `marked` spans get their ranks."""
    from matplotlib.figure import Figure

    cells = np.full((len(edges) - 1,) * 2, np.nan)
    cells[spans[:, 0], spans[:, 1] - 1] = scores

    def draw() -> Figure:
        figure = Figure(figsize=(7, 6), layout="constrained")
        axes = figure.subplots()
        figure.colorbar(axes.pcolormesh(edges, edges, cells, vmin=0), label="score")
        for rank, (start, end) in enumerate(marked, start=1):
            arrow = {"arrowstyle": "-", "color": "red"}
            axes.annotate(
                str(rank),
                (end, start),
                (-22, -22),
                textcoords="offset points",
                color="red",
                arrowprops=arrow,
            )
        axes.set(xlabel=f"end ({unit})", ylabel=f"start ({unit})", title=title[:100], aspect=1)
        axes.invert_yaxis()
        return figure

    write_figure(path, draw)
