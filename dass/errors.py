"""The errors that users see."""

from collections.abc import Collection, Iterable


class DassError(ValueError):
    """Something that the user can fix. The message is one line, and names the file at fault."""


class SeveralErrors(DassError):
    """Several faults of one file. It reads as the first, and `dass check` lists them all."""

    def __init__(self, first: str, *others: str) -> None:
        super().__init__(first)
        self.messages = [first, *others]


class MissingExtraError(DassError, ImportError):
    """An optional part of the package is not installed."""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise DassError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def one_line(error: Exception) -> str:
    """Another library's message, short enough for one of ours."""
    return " ".join(str(error).split())[:300]


def some(names: Iterable[object], most: int = 12) -> str:
    """A list for a message, cut short with a count of the rest."""
    texts = list(map(str, names))
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if texts[most:] else "")
