"""Praat's TextGrids and WebVTT's cues."""

import html
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from dass.data.annotations import Annotation, choose_tracks
from dass.data.classes import clean_name
from dass.data.options import SECONDS, ReadOptions
from dass.data.readers.documents import expecting, finite, read_document
from dass.data.readers.label_rows import POINTS_NOTE
from dass.data.readers.tables import parse_time
from dass.data.spans import Span
from dass.errors import DassError

# Praat reads only quoted texts and free-standing numbers, and ! starts a comment. All else is there
# for people, so the long and the short form are the same. pympi's reader takes 1e-05 for 5.
_TOKEN = re.compile(r'"((?:[^"]++|"")*+)"|!.*|(?<![^\s=])([-+]?\.?\d[^\s"!]*)|[^\s"=!]+')
_CONFIDENCE = re.compile(r" \(\d{1,3}%\)$")


def _tokens(text: str) -> Iterator[str | float]:
    for found in _TOKEN.finditer(text):
        if found[1] is not None:
            yield found[1].replace('""', '"')
        elif found[2] is not None:
            yield finite(found[2])


def read_textgrid(path: Path, options: ReadOptions) -> dict[str, Annotation]:
    tokens = _tokens(read_document(path))

    def text() -> str:
        if not isinstance(token := next(tokens, None), str):
            raise ValueError("a text is missing")
        return token

    def number() -> float:
        if not isinstance(token := next(tokens, None), float):
            raise ValueError("a number is missing")
        return token

    tiers: dict[str, list[Span]] = defaultdict(list)
    notes = []
    with expecting(path, "TextGrid in Praat's long or short text form"):
        if not text().startswith("ooTextFile") or text() != "TextGrid":
            raise ValueError("it has another header")
        _, seconds = number(), number()
        for _ in range(int(number())):
            kind, name, _, _ = text(), text(), number(), number()
            spans = tiers[name]
            for index in range(1, int(number()) + 1):
                start = number()
                end = number() if kind == "IntervalTier" else None
                label = clean_name(text())
                if end is None:
                    notes = [POINTS_NOTE]
                elif label:
                    spans.append(Span(label, start, end, f"tier {name!r}, interval {index}"))
        if next(tokens, None) is not None:
            raise ValueError("it has more intervals or tiers than it says")
    spans = choose_tracks(path, tiers, options, "tier")
    return {"": Annotation(path, spans, SECONDS, seconds=seconds, notes=notes)}


def read_webvtt(path: Path, options: ReadOptions) -> dict[str, Annotation]:
    lines = [line.strip() for line in read_document(path).split("\n")]
    if not next(filter(None, lines), "").startswith("WEBVTT"):
        raise DassError(f"{path}: not a WebVTT file, which starts with WEBVTT")
    spans = []
    for index in (index for index, line in enumerate(lines) if "-->" in line):
        where, (first, _, rest) = f"line {index + 1}", lines[index].partition("-->")
        cells = (first.strip(), "".join(rest.split()[:1]))
        start, end = (parse_time(cell[:40], True, f"{path}, {where}") for cell in cells)
        last = index + 1
        while last < len(lines) and lines[last] and "-->" not in lines[last]:
            last += 1
        label = clean_name(
            html.unescape(re.sub(r"<[^<>]*>", "", " ".join(lines[index + 1 : last])))
        )
        if not label:
            raise DassError(f"{path}, {where}: has no label")
        spans.append(Span(label, start, end, where))
    if not spans:
        raise DassError(f"{path}: has no labels")
    # `dass predict` puts its confidence after each label.
    if all(_CONFIDENCE.search(span.label) for span in spans):
        spans = [span._replace(label=_CONFIDENCE.sub("", span.label)) for span in spans]
    return {"": Annotation(path, spans, SECONDS)}
