"""The lines of the small text files in a data set."""

import unicodedata

# A spreadsheet pads its rows with these.
_PADDING = " \t,;"


def split_lines(content: str) -> list[tuple[int, str]]:
    """(line number, text) for each line that is neither empty nor a # comment."""
    numbered = enumerate(content.split("\n"), start=1)
    stripped = ((number, line.strip().strip(_PADDING)) for number, line in numbered)
    return [(number, text) for number, text in stripped if text and not text.startswith("#")]


def unquote(cell: str) -> str:
    if len(cell) > 1 and cell[0] == cell[-1] == '"':
        return cell[1:-1].replace('""', '"').strip()
    return cell


def quote(cell: str) -> str:
    """So that `split_lines` and `unquote` give it back."""
    is_plain = cell == cell.strip(f'{_PADDING}"#')
    return cell if is_plain else '"' + cell.replace('"', '""') + '"'


def loosen(name: str) -> str:
    """The same for spellings that differ only in letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
