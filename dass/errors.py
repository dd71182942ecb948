from collections.abc import Collection
from importlib.util import find_spec


class DassError(ValueError):
    """Something that the user can fix. The message is one line, and names the file at fault."""


class MissingExtraError(DassError, ImportError):
    """An optional part of the package is not installed."""


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise MissingExtraError(
            f"{extra} needs an extra that is not installed (no module {missing[0]}); in the "
            f'package\'s folder, run: pip install ".[{extra}]"'
        )


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise DassError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def one_line(error: Exception) -> str:
    """Another library's message, short enough for one of ours."""
    return " ".join(str(error).split())[:300]
