"""Safe reading of JSON and XML, which a small file can make very large or very deep."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from dass.errors import DassError, one_line
from dass.files import check_text_size, opened_text

# A parsed document takes some twenty times the memory of its text.
MAX_DOCUMENT_BYTES = 64 * 2**20
_MAX_DEPTH = 64


def read_document(path: Path) -> str:
    with opened_text(path, MAX_DOCUMENT_BYTES) as file:
        return file.read()


def load_json(path: Path) -> Any:
    text = read_document(path)
    try:
        return json.loads(text)
    except RecursionError as error:
        raise DassError(f"{path}: its JSON is nested too deeply") from error
    except ValueError as error:
        raise DassError(f"{path}: not valid JSON: {one_line(error)}") from error


def load_xml(path: Path, kind: str) -> Element:
    """Returns the root element. `kind` names the format in errors."""
    check_text_size(path, MAX_DOCUMENT_BYTES)
    parser, builder, depth = expat.ParserCreate(), TreeBuilder(), 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        if (depth := depth + 1) > _MAX_DEPTH:
            raise DassError(
                f"{path}, line {parser.CurrentLineNumber}: its XML is nested too deeply"
            )
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def refuse(*_: object) -> None:
        raise DassError(f"{path}: declares XML entities or defaults, which no {kind} has")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.AttlistDeclHandler = refuse
    try:
        parser.Parse(path.read_bytes(), True)
    except DassError:
        raise
    except OSError as error:
        raise DassError(f"{path}: {error.strerror}") from error
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise DassError(f"{path}: not a complete {kind} ({one_line(error)})") from error
    return builder.close()


@contextmanager
def expecting(where: object, kind: str) -> Iterator[None]:
    """Turns a missing field, or one of the wrong type, into a refusal."""
    try:
        yield
    except DassError:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        cause = f"it lacks {one_line(error)}" if isinstance(error, KeyError) else one_line(error)
        raise DassError(f"{where}: not a complete {kind} ({cause})") from error


def finite(value: Any) -> float:
    """Returns a field as a number. Use it inside `expecting`."""
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{number} is not a time")
    return number
