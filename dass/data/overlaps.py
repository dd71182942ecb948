"""Gives each frame its labels, where spans overlap, are ignored or mark frames as unknown."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from dass.data.options import BACKGROUND, UNKNOWN_NAMES, ReadOptions
from dass.data.readers.lines import loosen
from dass.data.spans import JOINT, UNSURE, Span, fill_gaps, round_to_frames


class LabelRules:
    """What the reading options say about each label."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self._ignored = set(map(loosen, options.ignore_classes or ()))
        self._marks = set(
            map(loosen, UNKNOWN_NAMES if options.unknown is None else options.unknown)
        )
        self._preferred = list(map(loosen, options.prefer or ()))
        background = [BACKGROUND] if options.background is None else options.background
        self._trackless = set(map(loosen, background)) if options.multi_label else set()

    def is_class(self, name: str) -> bool:
        """Whether a model has an output for it. Among tracks, background has none."""
        return loosen(name) not in self._ignored and loosen(name) not in self._trackless

    def is_ignored(self, span: Span) -> bool:
        return bool(self._ignored) and not any(self.separated([span]))

    def separated(self, spans: Iterable[Span], with_ignored: bool = False) -> Iterator[Span]:
        """A span for each label. Marks of unknown frames become `UNSURE`."""
        for span in spans:
            for label in span.label.split(JOINT):
                if (name := loosen(label.removeprefix(UNSURE))) in self._marks:
                    label = "" if label.startswith(UNSURE) else UNSURE
                if label and (with_ignored or name not in self._ignored):
                    yield span if label == span.label else span._replace(label=label)

    def named(self, spans: Iterable[Span], with_ignored: bool = False) -> list[Span]:
        """The spans that give their frames a class."""
        return [s for s in self.separated(spans, with_ignored) if not s.label.startswith(UNSURE)]

    def place(
        self, path: Path, spans: list[Span], frames: int, margin: float, keep_short: bool
    ) -> tuple[list[Span], list[Span]]:
        """Returns spans that cover each frame once, and the spans that are left without a frame.

        The arguments are those of `round_to_frames`.
        """
        layers, placed, lost = defaultdict(list), [], []
        for span in self.separated(spans):
            layers[self._layer(span.label)].append(span)
        for _, own in sorted(layers.items()):
            kept, short = round_to_frames(path, own, frames, margin, keep_short)
            placed.append(kept)
            lost += [span for span in short if not span.label.startswith(UNSURE)]
        gap = self.options.gap_class if self.options.gaps == BACKGROUND else UNSURE
        return fill_gaps(self._overlaid(placed), frames, gap), lost

    def _layer(self, label: str) -> tuple[int, str]:
        """Spans of different classes may not overlap within a layer. The first layer wins."""
        name, last = loosen(label), len(self._preferred)
        if label.startswith(UNSURE):
            return -1 if label == UNSURE else last + 1, name
        if self.options.multi_label:
            return 0, name
        return self._preferred.index(name) if name in self._preferred else last, ""

    def _overlaid(self, layers: list[list[Span]]) -> list[Span]:
        edges = sorted({edge for layer in layers for span in layer for edge in span[1:3]})
        places = {edge: index for index, edge in enumerate(edges)}
        covering: list[list[Span]] = [[] for _ in edges[1:]]
        for span in itertools.chain.from_iterable(layers):
            for own in covering[places[span.start] : places[span.end]]:
                own.append(span)
        found: list[Span] = []
        for (start, end), own in zip(itertools.pairwise(edges), covering, strict=True):
            if not own:
                continue
            if self.options.multi_label and own[0].label != UNSURE:
                label = JOINT.join(span.label for span in own)
            else:
                label = UNSURE if own[0].label.startswith(UNSURE) else own[0].label
            if found and found[-1][::2] == (label, start) and found[-1].where == own[0].where:
                start = found.pop().start
            found.append(Span(label, start, end, own[0].where))
        return found
