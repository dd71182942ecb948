"""The exceptions that end a probe, the wording of a refusal, and the warning of `accelerate`."""

import inspect
import os
import traceback
from pathlib import Path

from torch import nn
from torch.fx import Node

from dass_kernels.guards.modules import host_class, is_hosts_own, is_library
from dass_kernels.guards.refusals import Refusal, first_line


class NeedsFrames(Exception):
    """The probe's video was too short to show what a module does. Retry with `frames`."""

    def __init__(self, frames: int) -> None:
        self.frames = frames


class AccelerateWarning(UserWarning):
    """`accelerate` fused nothing, the model never runs fused, or its own code has a fault."""


def at(place: Node | str | None, refusal: Refusal) -> Refusal:
    """Gives `refusal` the user's line that made a node, or a "file:line", unless it has a line."""
    line = place.meta.get("line") if isinstance(place, Node) else place
    vars(refusal)["line"] = getattr(refusal, "line", None) or line
    return refusal


def reason_of(error: BaseException, module: nn.Module) -> str:
    """What the report says of an error that ended a probe of `module`."""
    reason = str(error) if isinstance(error, Refusal) else first_line(error)
    return located(reason, getattr(error, "line", None) or line_of(error) or forward_line(module))


def line_of(error: BaseException | None) -> str | None:
    """The innermost line of the user's code that the error, or its cause, passed through."""
    if error is None:
        return None
    lines = [
        f"{frame.f_code.co_filename}:{number}"
        for frame, number in traceback.walk_tb(error.__traceback__)
        # A compiled graph belongs to no Python module.
        if not is_library(frame.f_globals.get("__name__", __name__))
    ]
    return lines[-1] if lines else line_of(error.__cause__)


def forward_line(module: nn.Module) -> str | None:
    code = getattr(inspect.unwrap(host_class(module).forward), "__code__", None)
    if code is None or not is_hosts_own(module) or is_library(module.forward.__module__):
        return None
    return f"{code.co_filename}:{code.co_firstlineno}"


def located(reason: str, line: str | None) -> str:
    if line is None:
        return reason
    return f"{reason} ({os.path.relpath(line) if Path(line).is_relative_to(Path.cwd()) else line})"
