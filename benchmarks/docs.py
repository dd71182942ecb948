"""Fills the blocks of a page that lie between `<!-- name -->` and `<!-- end -->`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (header, *rows)]
    return [lines[0], "|---" * len(header) + "|", *lines[1:]]


def fill(page: str, blocks: Mapping[str, Sequence[str]]) -> None:
    """The page's other blocks stay as they are."""

    def filled(found: re.Match[str]) -> str:
        lines = blocks.get(found[1], found[2].splitlines())
        return "\n".join([f"<!-- {found[1]} -->", *lines, "<!-- end -->"])

    text = (DOCS / page).read_text(encoding="utf-8")
    text = re.sub(r"<!-- ([\w -]+) -->\n(.*?)<!-- end -->", filled, text, flags=re.DOTALL)
    (DOCS / page).write_text(text, encoding="utf-8")
