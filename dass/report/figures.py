"""Writing matplotlib figures, and the score map of candidate spans."""

import importlib
import io
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.files import write_atomically
from dass.report.fonts import DEFAULT_FAMILY, in_fonts


def import_in_background() -> None:
    """Starts importing matplotlib in a thread, so that a later drawing need not wait for it."""
    modules = ("matplotlib.figure", "matplotlib.backends.backend_agg")
    threading.Thread(target=lambda: [importlib.import_module(name) for name in modules]).start()


def write_figure(path: Path, draw: Callable[[], Any]) -> None:
    """Writes the matplotlib figure that `draw` makes as a PNG."""
    # Imported here because it takes half a second.
    import matplotlib
    from matplotlib.text import Text

    # Without this, a name between dollar signs is read as a formula.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        picture, figure = io.BytesIO(), draw()
        for text in figure.findobj(Text):
            if not text.get_text().isascii():
                parts = in_fonts(text.get_text())
                text.set_text("".join(part for part, _ in parts))
                if others := sorted({font.family for _, font in parts} - {DEFAULT_FAMILY}):
                    # matplotlib takes each character from the first family that has it.
                    text.set_fontfamily([DEFAULT_FAMILY, *others])
                    # The system's font may have no bold face.
                    text.set_fontweight("normal")
        figure.savefig(picture, format="png", dpi=120)
    write_atomically(path, picture.getvalue())


def write_score_map(
    path: Path,
    spans: NDArray[np.int64],
    scores: NDArray[np.float32],
    edges: NDArray[np.float64],
    unit: str,
    title: str,
    marked: Sequence[tuple[float, float]] = (),
) -> None:
    """Writes a PNG of every candidate span's score, by its start and end.

    `spans` is (candidates, 2) in clips, and `edges` has the clips' boundaries in `unit`. The
    `marked` spans, also in `unit`, are annotated with their ranks.
    """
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
