"""Why a user's code cannot be skipped, and where in that code the cause is."""

import inspect
import random
import sys
from typing import Any

from dass_kernels.guards.modules import is_library


class Refusal(Exception):
    """The user's code must run as it is. The message is the reason that the user sees."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")[:160]


def users_line() -> str | None:
    """The innermost running line of the user's own code, as "file:line"."""
    frame = inspect.currentframe()
    # Generated code, such as a fused program, has no module's name.
    while frame is not None and is_library(frame.f_globals.get("__name__", "dass_kernels")):
        frame = frame.f_back
    return frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"


def python_generators() -> list[Any]:
    """The states of Python's and NumPy's global generators."""
    states: list[Any] = [random.getstate()]
    if numpy_random := sys.modules.get("numpy.random"):
        kind, keys, *rest = numpy_random.get_state()
        states.append((kind, tuple(keys.tolist()), *rest))
    return states
