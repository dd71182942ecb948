"""Declares flags, by hand or from settings, and adds them to commands.

A flag that the user does not give is left out, so its default is that of the function it goes to.
"""

import functools
import inspect
import json
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from dass.data.options import ALL, FEATURE_FLAGS, FOLD_FLAGS, LABEL_FLAGS, TRACK_FLAGS, ReadOptions
from dass.errors import DassError
from dass.settings import DATA_FLAGS, Settings, about

Flags = dict[str, Any]


def flags_of(
    settings: type[Settings],
    *groups: str,
    without: Collection[str] = (),
    presets: Collection[Mapping[str, Any]] = (),
) -> Flags:
    """A flag for each setting in those groups, or in any group if none is named."""
    flags, kinds = {}, typing.get_type_hints(settings)
    for own in fields(settings):
        text, group, _, _, name = about(own)
        if group is None or own.name in without or (groups and group not in groups):
            continue
        if any(own.name in preset for preset in presets):
            text += " By default the preset's."
        elif own.default not in (None, MISSING):
            shown = ("off", "on")[own.default] if isinstance(own.default, bool) else own.default
            text += f" By default {shown}."
        kind = kinds[own.name]
        if typing.get_origin(kind) in (typing.Union, types.UnionType):
            kind = typing.get_args(kind)[0]
        flags[own.name] = flag(kind, text, group, name=name)
    return flags


def flag(kind: Any, text: str, group: str | None = None, *, name: str = "", **options: Any) -> Any:
    """An optional flag. A dict is given as NAME=VALUE, once for each entry."""
    if typing.get_origin(kind) is dict:
        kind, options["metavar"] = list[str], "NAME=VALUE"
    option = typer.Option(*filter(None, [name]), help=text, rich_help_panel=group, **options)
    return Annotated[kind | None, option]


def argument(metavar: str, text: str | None = None) -> Any:
    return typer.Argument(metavar=metavar, help=text)


def with_flags(*groups: Flags, **more: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds flags to a command. Its first argument is a dict of those that the user gave."""
    flags = {name: kind for group in (more, *groups) for name, kind in group.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {k: v for k in flags if (v := arguments.pop(k)) not in (None, [])}
            if "options" in given:
                given["options"] = parse_options(given["options"])
            command(given, **arguments)

        _, *own = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in flags.items()
        ]
        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
        return run

    return decorate


def take(flags: Flags, wanted: type[Settings] | Iterable[str]) -> Flags:
    """Removes and returns those of the given flags that are wanted, by class or by name."""
    names = wanted.__dataclass_fields__ if isinstance(wanted, type) else wanted
    return {name: flags.pop(name) for name in names if name in flags}


def split_flag(text: str) -> Any:
    """--split, for a command that also takes "all"."""

    def parse(value: str) -> int | str:
        if value.lower() != ALL and not value.isdecimal():
            raise typer.BadParameter(f"{value!r} is neither a split's number nor {ALL}")
        return int(value) if value.isdecimal() else ALL

    return flag(str, text, DATA_FLAGS, parser=parse, metavar="N|all")


def parse_options(texts: list[str]) -> dict[str, Any]:
    """Parses NAME=VALUE. A value that is not JSON is taken as text."""
    options: dict[str, Any] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            raise DassError(f"--option takes NAME=VALUE, not {text!r}")
        options[name] = value
        with suppress(json.JSONDecodeError):
            options[name] = json.loads(value)
    return options


FEATURES = flags_of(ReadOptions, FEATURE_FLAGS)
LABELS = flags_of(ReadOptions, LABEL_FLAGS)
TRACKS = flags_of(ReadOptions, TRACK_FLAGS)
UNKNOWN_FRAMES = flags_of(ReadOptions, TRACK_FLAGS, without=["multi_label"])
# For the tasks that need one known class for each frame.
PLAIN_READING = FEATURES | LABELS | flags_of(ReadOptions, FOLD_FLAGS)
SPLIT = {"split": flag(int, "Which split's train and test lists to use. By default 1.", DATA_FLAGS)}
DEVICE = {
    "device": flag(str, "cpu, cuda or cuda:N. By default a GPU if there is one."),
    "threads": flag(int, "CPU threads. By default one per core.", min=1),
}
BACKEND = {"backend": flag(str, "A backend that `dass info` lists. By default the fastest.")}
OVERWRITE = {"overwrite": flag(bool, "Replace output that exists.", name="--overwrite")}
NEW_RUN = {"resume": flag(bool, "Continue the run in --out.", name="--resume")} | OVERWRITE | DEVICE
RUNS_OWN_DATA = {
    "data": flag(Path, "The data set. By default the run's."),
    "split": flag(int, "The split. By default the run's."),
}
MOVED_WEIGHTS = {
    "weights": flag(
        list[Path], "For a video: where the backbone's weights are, if they have moved."
    )
}
