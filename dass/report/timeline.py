"""Pictures of labels over time: a timeline, or an ethogram with a row for each class."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import east_asian_width

import numpy as np

from dass.data.options import BACKGROUND
from dass.metrics.labelling import UNKNOWN, Labelling, known_frames, stretches
from dass.report.colours import class_colours
from dass.report.figures import DPI, check_picture, write_figures
from dass.report.fonts import legible

# Each source, such as the truth or a rater, with its labels by video.
Sources = Mapping[str, Mapping[str, Labelling | Sequence[str]]]

# Sizes in inches, set here because an automatic layout would draw everything twice.
_WIDTH, _ROW, _HEADING, _CHARACTER = 10, 0.24, 0.3, 0.075
# The room for bars in one figure. A PDF has more pages, and a PNG's height is limited.
_ROOM = {"pdf": 11.0, "png": 60_000 / DPI, "svg": math.inf}
_LEGEND_COLUMNS = 6
# The width of the legend, and of an entry's patch and gaps, in narrow characters.
_LEGEND_WIDTH, _PATCH_WIDTH = 140, 9
_SHADES = ("0.25", "0.55", "0.75")
_HATCHED: dict[str, Any] = {
    "facecolor": "white",
    "edgecolor": "0.7",
    "hatch": "////",
    "linewidth": 0,
}


class Pictures(NamedTuple):
    """The pictures that a command was asked for."""

    timeline: Path | None = None
    ethogram: Path | None = None

    def check(self, overwrite: bool) -> None:
        for path in self:
            check_picture(path, overwrite)

    def write(self, sources: Sources, title: str, classes: Iterable[str]) -> None:
        for path, is_ethogram in zip(self, (False, True), strict=True):
            if path:
                write_timeline(path, sources, title, list(classes), is_ethogram=is_ethogram)


def write_timeline(
    path: Path,
    sources: Sources,
    title: str = "",
    classes: Iterable[str] = (),
    *,
    is_ethogram: bool = False,
    most: int | None = None,
    file_format: str | None = None,
) -> None:
    """Draws every video, or the first `most`. Classes that may overlap always get an ethogram.

    `classes` are the run's or the data set's, which decide the colours.
    """
    file_format = file_format or path.suffix.lower()[1:]
    videos = list(dict.fromkeys(itertools.chain.from_iterable(sources.values())))
    shown = {
        video: {name: Labelling.of(own[video]) for name, own in sources.items() if video in own}
        for video in videos[:most]
    }
    drawing = _Drawing(shown, list(sources), classes, is_ethogram)
    count = max(1, int(min(len(shown), _ROOM[file_format] / drawing.block)))
    pages = [videos[:most][first : first + count] for first in range(0, len(shown), count)]
    pages = pages if file_format == "pdf" else pages[:1]
    if (drawn := sum(map(len, pages))) < len(videos):
        title = f"{title} (the first {drawn} of {len(videos)} videos)".strip()
    write_figures(path, (drawing.page(own, title) for own in pages), file_format)


@dataclass
class _Bars:
    corners: list[Any] = field(default_factory=list)
    colours: list[Any] = field(default_factory=list)

    def add(self, spans: Any, top: float, height: float, colour: Any = None) -> None:
        """`spans` has a row of (start, end) for each bar."""
        levels = np.broadcast_to([top, top, top + height, top + height], (len(spans), 4))
        self.corners.append(np.stack([spans[:, [0, 1, 1, 0]], levels], 2))
        self.colours += [colour] * len(spans)


class _Drawing:
    """All videos share one axis of time, which is in seconds if they all have times."""

    def __init__(
        self,
        videos: Mapping[str, Mapping[str, Labelling]],
        sources: list[str],
        classes: Iterable[str],
        is_ethogram: bool,
    ) -> None:
        every = [labels for own in videos.values() for labels in own.values()]
        self.videos, self.sources = videos, sources
        self.is_ethogram = is_ethogram or any(labels.is_multi_label for labels in every)
        self.in_seconds = all(labels.times is not None for labels in every)
        self.length = max(self._edges(labels)[-1] for labels in every)
        self.has_unknown = any((labels.values == UNKNOWN).any() for labels in every)
        names = sorted({name for labels in every for name in labels.present()})
        if self.is_ethogram:
            names = [name for name in names if name.lower() != BACKGROUND] or list(every[0].classes)
        self.colours = class_colours(classes, names)
        self.rows = names if self.is_ethogram else sources
        self.block = _HEADING + _ROW * len(self.rows)

    def _edges(self, labels: Labelling) -> Any:
        return labels.edges - labels.edges[0] if self.in_seconds else np.arange(len(labels) + 1)

    def _legend(self) -> Iterator[tuple[str, dict[str, Any]]]:
        if not self.is_ethogram:
            yield from ((name, {"color": colour}) for name, colour in self.colours.items())
        elif self.sources[1:]:
            shades = zip(self.sources[:-1], itertools.cycle(_SHADES), strict=False)
            yield from ((name, {"color": shade}) for name, shade in shades)
            yield f"{self.sources[-1]} (in colour)", {"color": next(iter(self.colours.values()))}
        if self.has_unknown:
            yield "unknown", _HATCHED

    def _add(self, labels: Labelling, source: int, top: float, bars: _Bars, unknown: _Bars) -> None:
        edges, height = self._edges(labels), 0.88 * _ROW
        if not self.is_ethogram:
            top += source * _ROW
            unknown.add(edges[stretches(~known_frames(labels.values))], top, height)
            for name in labels.present():
                bars.add(edges[stretches(labels.track(name) == 1)], top, height, self.colours[name])
            return
        height /= len(self.sources)
        shade = source + 1 < len(self.sources) and _SHADES[source % len(_SHADES)]
        for row, name in enumerate(self.rows):
            track, level = labels.track(name), top + row * _ROW + source * height
            bars.add(edges[None, [0, -1]], level, height, "0.96")
            bars.add(edges[stretches(track == 1)], level, height, shade or self.colours[name])
            unknown.add(edges[stretches(track == UNKNOWN)], level, height)

    def page(self, videos: Sequence[str], title: str) -> Any:
        from matplotlib.collections import PolyCollection
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch

        entries = list(self._legend())
        columns = _LEGEND_WIDTH // (_widest(name for name, _ in entries) + _PATCH_WIDTH)
        columns = max(1, min(_LEGEND_COLUMNS, columns))
        above, below = 0.3, 0.55 + 0.2 * math.ceil(len(entries) / columns)
        body, left = len(videos) * self.block, min(4, 0.2 + _CHARACTER * _widest(self.rows))
        height = above + body + below
        figure = Figure(figsize=(_WIDTH, height))
        axes = figure.add_axes((left / _WIDTH, below / height, 0.98 - left / _WIDTH, body / height))
        axes.set(xlim=(0, self.length), ylim=(body, 0), yticks=[])
        axes.set_xlabel("time (s)" if self.in_seconds else "frame")
        axes.spines[["left", "right", "top"]].set_visible(False)
        bars, unknown, beside = _Bars(), _Bars(), axes.get_yaxis_transform()
        for number, video in enumerate(videos):
            top = number * self.block + _HEADING
            axes.text(0, top - 0.05, video, transform=beside)
            for row, name in enumerate(self.rows):
                level = top + (row + 0.44) * _ROW
                axes.text(-0.008, level, name, ha="right", va="center", transform=beside)
            for source, labels in self.videos[video].items():
                self._add(labels, self.sources.index(source), top, bars, unknown)
        if bars.corners:
            axes.add_collection(
                PolyCollection(list(np.concatenate(bars.corners)), facecolors=bars.colours, lw=0)
            )
        axes.add_collection(PolyCollection(list(np.concatenate(unknown.corners)), **_HATCHED))
        figure.suptitle(title, y=1 - 0.08 / height, fontweight="bold")
        handles = [Patch(**style, label="class") for _, style in entries]
        legend = figure.legend(handles=handles, loc="lower center", ncols=columns, frameon=False)
        # Set afterwards, because a legend leaves out labels that start with an underscore.
        for text, (name, _) in zip(legend.get_texts(), entries, strict=True):
            text.set_text(name)
        return figure


def _widest(names: Iterable[str]) -> int:
    texts = map(legible, names)
    return max((len(t) + sum(east_asian_width(c) == "W" for c in t) for t in texts), default=0)
