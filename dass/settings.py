"""Typed settings. One declaration gives a setting's check, its flag and its key in a file."""

import dataclasses
import difflib
import functools
import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, TypeVar, cast

from annotated_types import Ge, Gt, Lt

from dass.errors import DassError, check_choice

Count = Annotated[int, Gt(0)]
Whole = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
BelowOne = Annotated[float, Ge(0), Lt(1)]

DATA_FLAGS, MODEL_FLAGS = "The data", "The model"
TRAINING_FLAGS, SCORING_FLAGS = "Training", "Scoring"

T = TypeVar("T")


class About(NamedTuple):
    help: str = ""
    # The heading under which `--help` lists its flag. A setting without one has no flag.
    group: str | None = None
    choices: Collection[str] | None = None
    # Whether a given text is a path, and so relative to some folder.
    is_path: Callable[[str], bool] | None = None
    flag: str = ""  # if it is not the setting's own name


def setting(default: T, help: str = "", group: str | None = None, **about: Any) -> T:
    """A field of a `Settings` class. The other arguments are those of `About`."""
    metadata = {"about": About(help, group, **about)}
    if isinstance(default, list | dict):
        return cast(T, field(default_factory=default.copy, metadata=metadata))
    return field(default=default, metadata=metadata)


def same_as(other: type["Settings"], name: str) -> Any:
    """A field with the default and description of one in another class."""
    own = other.__dataclass_fields__[name]
    default = own.default if own.default_factory is MISSING else own.default_factory()
    return setting(default, **about(own)._asdict())


def seed_setting() -> int:
    return setting(
        0, "Decides the first weights, the order of the data and dropout.", TRAINING_FLAGS
    )


DATA_FOLDER = {"about": About("The data set's folder.", is_path=bool)}


def about(own: dataclasses.Field[Any]) -> About:
    return cast(About, own.metadata.get("about", About()))


@dataclass(frozen=True)
class Settings:
    """The base of dataclasses that raise a DassError for a wrong name, type or value.

    Values are kept as a run's JSON will give them back, so a tuple may become a list.
    """

    def __new__(cls, *positional: Any, **values: Any) -> Self:
        for name in values:
            cls._field(name)
        first = [own.name for own in fields(cls) if not own.kw_only][: len(positional)]
        return super().__new__(cls)._naming([*first, *values])

    def _naming(self, names: Iterable[str]) -> Self:
        """Notes which settings the user gave, as opposed to defaults."""
        object.__setattr__(self, "_given", frozenset(names))
        return self

    def was_given(self, name: str) -> bool:
        return name in vars(self).get("_given", self.as_dict())

    def as_dict(self) -> dict[str, Any]:
        return {own.name: getattr(self, own.name) for own in fields(self)}

    def inheriting(self, stored: Self) -> Self:
        """A resumed run's settings: those that were given, and the stored run's for the rest."""
        given = {}
        for name in filter(self.was_given, self.as_dict()):
            value = getattr(self, name)
            given[name] = (
                value.inheriting(getattr(stored, name)) if isinstance(value, Settings) else value
            )
        return stored.overridden(given)

    def __post_init__(self) -> None:
        for own in fields(self):
            if (value := getattr(self, own.name)) is not own.default:
                object.__setattr__(self, own.name, _validated(own, value))

    @classmethod
    def checked(cls, values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
        """Checks some of the settings, and makes their paths absolute, starting at `folder`."""
        return {
            name: _absolute(cls._field(name), _validated(cls._field(name), value), folder)
            for name, value in values.items()
        }

    @classmethod
    def from_preset(
        cls, presets: Mapping[str, dict[str, Any]], name: str, changes: dict[str, Any]
    ) -> Self:
        check_choice("preset", name, presets)
        # The first preset is the default, so choosing it asks for nothing.
        is_default = name == next(iter(presets))
        return cls(**presets[name] | changes)._naming(
            changes if is_default else cls.__dataclass_fields__
        )

    def absolute(self) -> Self:
        """A copy whose paths are absolute, as a run stores them."""
        values = {f.name: _absolute(f, getattr(self, f.name), Path()) for f in fields(self)}
        return replace(self, **values)

    def overridden(self, given: Mapping[str, Any]) -> Self:
        """A copy with those of the given values that are not None."""
        return replace(self, **{name: value for name, value in given.items() if value is not None})

    @classmethod
    def _field(cls, name: str) -> dataclasses.Field[Any]:
        if name not in (known := cls.__dataclass_fields__):
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]}?" if close else f"they are {', '.join(known)}"
            raise DassError(f"{name} is not one of the settings; {hint}")
        return known[name]


@functools.cache
def _adapter(own: dataclasses.Field[Any]) -> Any:
    # Imported on first use, because it would add half to the start of `dass --help`.
    import pydantic

    config = (
        None if dataclasses.is_dataclass(own.type) else pydantic.ConfigDict(allow_inf_nan=False)
    )
    return pydantic.TypeAdapter(cast(Any, own.type), config=config)


def _as_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    # Anything else is a NumPy value, or is refused.
    return value.as_dict() if isinstance(value, Settings) else value.tolist()


def _validated(own: dataclasses.Field[Any], value: Any) -> Any:
    if isinstance(value, Settings) and type(value) is own.type:
        return value
    try:
        valid = _adapter(own).validate_json(json.dumps(value, default=_as_json), strict=True)
    except (AttributeError, TypeError) as error:
        raise DassError(f"{own.name} cannot be stored in a run's JSON: {value!r}") from error
    except ValueError as error:
        cause = cast(Any, error).errors()[0]["msg"].partition(" ")[2].replace("array", "list")
        raise DassError(f"{own.name} {cause}, not {value!r}") from error
    if valid is not None and (choices := about(own).choices):
        check_choice(own.name, valid, choices)
    return valid


def _absolute(own: dataclasses.Field[Any], value: Any, folder: Path) -> Any:
    if isinstance(value, Settings):
        return value.absolute()
    if value is None or (is_path := about(own).is_path) is None:
        return value
    if isinstance(value, list):
        return [_absolute(own, each, folder) for each in value]
    return str((folder / value).resolve()) if is_path(value) else value
