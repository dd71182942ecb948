"""Class names, and the mapping file that lists them."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from dass.data import limits
from dass.data.limits import MAX_CLASSES
from dass.data.overlaps import LabelRules
from dass.data.readers.lines import loosen, quote, split_lines, unquote
from dass.data.spans import JOINT, UNSURE, Span
from dass.errors import DassError
from dass.files import read_text, write_atomically
from dass.metrics.labelling import UNKNOWN, Labels

_ENTRY = re.compile(r'"?(-?\d{1,18})"?[\s,;]+(.+)')


class NameIndex:
    """Looks a name up exactly or, if only one name then matches, ignoring case and spacing."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._exact = {name: index for index, name in enumerate(self.names)}
        self._loose: dict[str, int | None] = {}
        for index, name in enumerate(self.names):
            self._loose[loosen(name)] = None if loosen(name) in self._loose else index

    def find(self, name: str) -> int | None:
        return self._exact[name] if name in self._exact else self._loose.get(loosen(name))

    def spelling(self, name: str) -> str | None:
        """Returns the name as this index spells it, or None if it is not there."""
        return None if (index := self.find(name)) is None else self.names[index]


class ClassNames(NameIndex):
    """The classes in order. `source` tells error messages where they came from."""

    def __init__(self, names: Iterable[str], source: str) -> None:
        super().__init__(names)
        self.source = source

    def background(self, wanted: Sequence[str] | None) -> list[str]:
        """Returns the classes that edit and F1 leave out: by default "background", if it exists."""
        names = []
        for name in ["background"] if wanted is None else filter(None, wanted):
            if (found := self.spelling(name)) is not None:
                names.append(found)
            elif wanted is not None:
                raise DassError(f"the background class {name!r} is not in {self.source}")
        return names


def read_mapping(path: Path) -> ClassNames:
    """Reads lines of `<id> <name>`, after any title or header. The ids only order the classes."""
    names: dict[int, str] = {}
    for number, text in split_lines(read_text(path)):
        entry = _ENTRY.fullmatch(text)
        if entry is None:
            if names:
                raise DassError(f"{path}, line {number}: expected '<id> <name>', not {text[:60]!r}")
            continue
        identifier, name = int(entry[1]), unquote(entry[2])
        if identifier in names or name in names.values():
            repeated = f"id {identifier}" if identifier in names else f"class {name!r}"
            raise DassError(f"{path}, line {number}: the {repeated} is listed twice")
        names[identifier] = name
        _check_class(name, len(names), f"{path}, line {number}")
    if not names:
        raise DassError(f"{path}: has no lines of the form '<id> <name>'")
    return ClassNames([names[identifier] for identifier in sorted(names)], str(path))


def _check_class(name: str, count: int, where: str) -> None:
    if name.startswith("#"):
        raise DassError(
            f"{where}: the class {name!r} starts with #, so it would be a comment in a label "
            "file; rename it"
        )
    if count > MAX_CLASSES:
        raise DassError(f"{where}: there are more classes than the limit of {MAX_CLASSES:,}")


def mapping_text(names: Sequence[str]) -> str:
    return "".join(f"{index} {quote(name)}\n" for index, name in enumerate(names))


def write_mapping(path: Path, names: Sequence[str]) -> None:
    write_atomically(path, mapping_text(names))


def class_order(name: str) -> tuple[bool, str]:
    """Sorts background first, then the others by name."""
    name = loosen(name)
    return name != "background", name.zfill(9 * name.isdigit())


def clean_name(cell: str) -> str:
    """Puts a cell on one line, and drops the ' that stops a spreadsheet from running a formula."""
    printable = "".join(" " if unicodedata.category(char) == "Cc" else char for char in cell)
    return re.sub(r"^'(?=[=+\-@])", "", " ".join(printable.split()))


def classes_of(files: Iterable[tuple[Path, Sequence[Span]]], source: str) -> ClassNames:
    """Collects the classes of the spans: background first, then the others by name.

    Spellings that differ only in case or spacing are one class, with the commonest spelling.
    """
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for path, spans in files:
        for span in spans:
            spellings[loosen(span.label)][span.label] += 1
            _check_class(span.label, len(spellings), f"{path}, {span.where}")
    order = sorted(spellings, key=class_order)
    return ClassNames([spellings[name].most_common(1)[0][0] for name in order], source)


def class_of(span: Span, classes: ClassNames, path: Path) -> int:
    """Returns the class number of a span's label. The error suggests a similar name."""
    if (index := classes.find(span.label)) is None:
        similar = difflib.get_close_matches(span.label[:60], classes.names, 1, 0.5)
        raise DassError(
            f"{path}, {span.where}: the label {span.label[:60]!r} is not in {classes.source}"
            + (f", which has {similar[0]!r}" if similar else "")
        )
    return index


def resolve_labels(
    spans: Sequence[Span], classes: ClassNames, path: Path, rules: LabelRules
) -> Labels:
    """Returns each frame's labels as `Labelling.values`, from sorted spans that leave no gap."""
    lengths = [int(span.end - span.start) for span in spans]
    if not rules.options.multi_label:
        found = [UNKNOWN if s.label == UNSURE else class_of(s, classes, path) for s in spans]
        return np.array(found, np.int64).repeat(lengths)
    limits.check_tracks(sum(lengths), len(classes.names), path)
    rows = np.zeros((len(spans), len(classes.names)), np.int8)
    for row, span in zip(rows, spans, strict=True):
        # Marks of unknown classes sort first, so a label that is given as well has the last word.
        for label in sorted(span.label.split(JOINT)):
            if label == UNSURE:
                row[:] = UNKNOWN
            elif label.startswith(UNSURE):
                if (index := classes.find(label[1:])) is not None:
                    row[index] = UNKNOWN
            elif rules.is_class(label):
                row[class_of(span._replace(label=label), classes, path)] = 1
    return rows.repeat(lengths, 0)
