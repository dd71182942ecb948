"""Writing matplotlib figures, and the score map of candidate spans."""

import importlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from dass.errors import DassError
from dass.files import refuse_existing, replacing
from dass.report.fonts import DEFAULT_FAMILY, in_fonts

PICTURES, DPI = ("png", "svg", "pdf"), 120
_STYLE = {
    # Without these, a name between dollar signs is read as a formula.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    # Journals ask for text that can be edited, in embedded TrueType fonts.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
}


def import_in_background() -> None:
    """Starts importing matplotlib in a thread, so that a later drawing need not wait for it."""
    modules = ("matplotlib.figure", "matplotlib.backends.backend_agg")
    threading.Thread(target=lambda: [importlib.import_module(name) for name in modules]).start()


def check_picture(path: Path | None, overwrite: bool) -> None:
    if path is not None:
        if path.suffix.lower()[1:] not in PICTURES:
            raise DassError(f"{path}: the name must end in .png, .svg or .pdf")
        refuse_existing(path, overwrite)


def write_figures(path: Path, pages: Iterable[Any], file_format: str | None = None) -> None:
    """Writes the matplotlib figures that a generator makes. Only a PDF takes more than one."""
    # Imported here because it takes half a second.
    import matplotlib

    file_format = file_format or path.suffix.lower()[1:]
    with matplotlib.rc_context(cast(Any, _STYLE)), replacing(path) as file, ExitStack() as stack:
        target: Any = file
        if file_format == "pdf":
            from matplotlib.backends.backend_pdf import PdfPages

            target = stack.enter_context(PdfPages(file))
        for figure in pages:
            _choose_fonts(figure)
            figure.savefig(target, format=file_format, dpi=DPI)


def _choose_fonts(figure: Any) -> None:
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            parts = in_fonts(text.get_text())
            text.set_text("".join(part for part, _ in parts))
            if others := sorted({font.family for _, font in parts} - {DEFAULT_FAMILY}):
                # matplotlib takes each character from the first family that has it.
                text.set_fontfamily([DEFAULT_FAMILY, *others])
                # The system's font may have no bold face.
                text.set_fontweight("normal")


def write_score_map(
    path: Path,
    spans: NDArray[np.int64],
    scores: NDArray[np.float32],
    edges: NDArray[np.float64],
    unit: str,
    title: str,
    marked: Sequence[tuple[float, float]] = (),
) -> None:
    """Writes a picture of every candidate span's score, by its start and end.

    `spans` is (candidates, 2) in clips, and `edges` has the clips' boundaries in `unit`. The
    `marked` spans, also in `unit`, are annotated with their ranks.
    """
    from matplotlib.figure import Figure

    cells = np.full((len(edges) - 1,) * 2, np.nan)
    cells[spans[:, 0], spans[:, 1] - 1] = scores

    def draw() -> Iterator[Figure]:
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
        yield figure

    write_figures(path, draw())
