"""A picture of each video's predicted segments, under its true ones."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unicodedata import east_asian_width

from dass.data.classes import NameIndex
from dass.data.partial_labels import UNLABELLED
from dass.errors import DassError
from dass.files import refuse_existing
from dass.metrics.segments import segments
from dass.report.figures import write_figure
from dass.report.fonts import legible

MAX_VIDEOS = 12
_LEGEND_COLUMNS = 6
# The width of the legend, and of an entry's patch and gaps, in narrow characters.
_LEGEND_WIDTH, _PATCH_WIDTH = 140, 9
_GREYS = {"background": "0.88", UNLABELLED: "0.7"}

Labels = Mapping[str, Sequence[str]]


def check_picture(path: Path | None, overwrite: bool) -> None:
    if path is not None:
        if path.suffix.lower() != ".png":
            raise DassError(f"{path}: the name must end in .png")
        refuse_existing(path, overwrite)


def write_timeline(
    path: Path,
    predictions: Labels,
    truths: Labels | None = None,
    title: str = "",
    classes: Iterable[str] = (),
) -> None:
    """Writes a PNG of the first `MAX_VIDEOS` videos. `classes` are the run's or the data set's."""
    write_figure(path, lambda: _draw(predictions, truths, title, classes))


def _draw(predictions: Labels, truths: Labels | None, title: str, classes: Iterable[str]) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    videos = list(predictions)[:MAX_VIDEOS]
    if len(videos) < len(predictions):
        title = f"{title} (the first {len(videos)} of {len(predictions)} videos)"
    rows = {"prediction": predictions} | ({} if truths is None else {"truth": truths})
    shown = sorted({name for row in rows.values() for v in videos for name in row[v]})
    colours = class_colours(classes, shown)
    widest = max(
        len(text) + sum(east_asian_width(c) == "W" for c in text) for text in map(legible, shown)
    )
    columns = max(1, min(_LEGEND_COLUMNS, _LEGEND_WIDTH // (widest + _PATCH_WIDTH)))
    legend_rows = math.ceil(len(shown) / columns)
    # Sizes in inches, set here because an automatic layout would draw everything twice.
    bars, gap, above, below = 0.24 * len(rows), 0.46, 0.55, 0.6 + 0.2 * legend_rows
    height = above + len(videos) * (bars + gap) - gap + below
    figure = Figure(figsize=(10, height))
    margins = {"left": 0.08, "right": 0.98, "top": 1 - above / height, "bottom": below / height}
    grid = margins | {"hspace": gap / bars}
    all_axes = figure.subplots(len(videos), squeeze=False, gridspec_kw=grid)[:, 0]
    for video, axes in zip(videos, all_axes, strict=True):
        for level, row in enumerate(rows.values()):
            runs = segments(row[video])
            axes.broken_barh(
                [(start, end - start) for _, start, end in runs],
                (level - 0.44, 0.88),
                facecolors=[colours[str(label)] for label, _, _ in runs],
            )
        axes.set_title(video, loc="left", fontsize=9, pad=2, y=1)
        axes.set_yticks(range(len(rows)), list(rows))
        axes.set_xlim(0, len(predictions[video]))
        axes.tick_params(axis="y", length=0)
        axes.spines[:].set_visible(False)
    all_axes[-1].set_xlabel("frame")
    figure.suptitle(title, y=1 - 0.08 / height, fontweight="bold")
    legend = figure.legend(
        handles=[Patch(color=colour, label="class") for colour in colours.values()],
        loc="lower center",
        ncols=columns,
        frameon=False,
    )
    # Set afterwards, because a legend leaves out labels that start with an underscore.
    for text, name in zip(legend.get_texts(), colours, strict=True):
        text.set_text(name)
    return figure


def class_colours(classes: Iterable[str], shown: Iterable[str] | None = None) -> dict[str, Any]:
    """Returns a matplotlib colour for each name that is `shown`, by default for each class.

    A class's colour depends only on the set of `classes`. Background is grey.
    """
    from matplotlib import colormaps

    known = NameIndex(sorted(set(classes)))
    spelled = {n: known.spelling(n) or n for n in (known.names if shown is None else shown)}
    # Names that are not among the classes come last, so that they move no class.
    names = dict.fromkeys([*known.names, *sorted(spelled.values())])
    # tab20's dark shades, then its light ones, without its greys.
    palette = [colormaps["tab20"](i) for i in (*range(0, 20, 2), *range(1, 20, 2)) if i // 2 != 7]
    # Past those, golden-ratio steps keep neighbours in the alphabet far apart in colour.
    palette += [colormaps["turbo"](i * 0.618034 % 1) for i in range(len(names) - len(palette))]
    colours = dict(zip((n for n in names if n.lower() not in _GREYS), palette, strict=False))
    return {name: _GREYS.get(own.lower()) or colours[own] for name, own in spelled.items()}


def class_levels(
    classes: Iterable[str], shown: Iterable[str] | None = None
) -> dict[str, tuple[int, ...]]:
    """Returns the colours of `class_colours` as red, green and blue from 0 to 255."""
    from matplotlib.colors import to_rgb

    colours = class_colours(classes, shown).items()
    return {name: tuple(round(255 * part) for part in to_rgb(colour)) for name, colour in colours}
