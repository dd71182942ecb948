"""Text files with one entry a line: per-frame labels, mappings and split lists."""

import unicodedata
from pathlib import Path

from dass.data.readers.tables import LABEL_HEADINGS
from dass.errors import DassError
from dass.files import read_text

# A spreadsheet pads its rows with these.
_PADDING = " \t,;"
# MS-TCN and its forks write this line, then all of a video's labels on the next.
RECOGNITION_HEADER = "### frame level recognition"


def split_lines(content: str) -> list[tuple[int, str]]:
    """Returns (line number, text) for each line that is neither empty nor a # comment."""
    lines = content.split("\n")
    # A file of labels repeats a few lines many times.
    stripped = ((line, line.strip().strip(_PADDING)) for line in set(lines))
    texts = {line: text for line, text in stripped if text and not text.startswith("#")}
    return [(number, texts[line]) for number, line in enumerate(lines, start=1) if line in texts]


def unquote(cell: str) -> str:
    if len(cell) > 1 and cell[0] == cell[-1] == '"':
        return cell[1:-1].replace('""', '"').strip()
    return cell


def quote(cell: str) -> str:
    """Quotes the text if `split_lines` and `unquote` would not otherwise give it back unchanged."""
    is_plain = cell == cell.strip(f'{_PADDING}"#')
    return cell if is_plain else '"' + cell.replace('"', '""') + '"'


def loosen(name: str) -> str:
    """Normalises letter case, spacing and Unicode form, for comparing names."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def read_label_lines(path: Path, heading: str | None = None) -> list[tuple[int, str]]:
    """Returns (line number, label) for each frame. The file may have `heading` as its header."""
    text = read_text(path)
    lines = split_lines(text)
    headings = [*LABEL_HEADINGS, (heading or "").casefold()]
    if RECOGNITION_HEADER in text.lower():
        headings = []
        lines = [(number, label) for number, line in lines for label in line.split()]
    if '"' in text:
        lines = [(number, unquote(label)) for number, label in lines]
    # Skip a header and any title above it. A class named "label" would occur more than once.
    for index, (_, label) in enumerate(lines[:3]):
        if label.casefold() in headings and sum(name == label for _, name in lines) == 1:
            lines = lines[index + 1 :]
            break
    if not lines:
        raise DassError(f"{path}: has no labels")
    return lines
