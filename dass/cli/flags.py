"""Makes a command's flags from its settings."""

import functools
import inspect
import json
import types
import typing
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields
from typing import Annotated, Any

import typer

from dass.data.options import FEATURE_FLAGS, LABEL_FLAGS, ReadOptions
from dass.errors import DassError
from dass.settings import Settings, about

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
            shown = (
                {True: "on", False: "off"}[own.default] if kinds[own.name] is bool else own.default
            )
            text += f" By default {shown}."
        kind = kinds[own.name]
        if typing.get_origin(kind) in (typing.Union, types.UnionType):
            kind = typing.get_args(kind)[0]
        flags[own.name] = flag(kind, text, group, *filter(None, [name]))
    return flags


def flag(kind: Any, text: str, group: str, *names: str) -> Any:
    """A dict is given as NAME=VALUE, once for each entry."""
    is_dict = typing.get_origin(kind) is dict
    metavar = "NAME=VALUE" if is_dict else None
    option = typer.Option(*names, help=text, rich_help_panel=group, metavar=metavar)
    return Annotated[(list[str] if is_dict else kind) | None, option]


def with_flags(*groups: Flags) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds flags to a command. Its first argument is a dict of those that the user gave."""
    flags = {name: kind for group in groups for name, kind in group.items()}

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


def take(flags: dict[str, Any], settings: type[Settings]) -> dict[str, Any]:
    """Removes and returns the given flags that belong to one class of settings."""
    return {own.name: flags.pop(own.name) for own in fields(settings) if own.name in flags}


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
