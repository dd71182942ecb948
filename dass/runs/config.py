import json
import math
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from dass.data.options import ReadOptions
from dass.data.splits import names_a_table
from dass.errors import DassError
from dass.files import read_text
from dass.metrics.scores import check_protocol
from dass.training.migrations import migrated

LAST, VALIDATION, TEST = EPOCH_CHOICES = ("last", "validation", "test")


@dataclass(frozen=True)
class TrainConfig:
    """Everything that decides a run's weights and scores. None stands for the model's recipe."""

    data: str
    split: int = 1
    model: str = "dass"
    options: dict[str, Any] = field(default_factory=dict)
    epochs: int | None = None
    seed: int = 0
    learning_rate: float | None = None
    batch_size: int = 1
    precision: str = "float32"
    standardize: bool | None = None
    layout: str | None = None
    fps: float | None = None
    background: list[str] | None = None
    protocol: str = "mstcn"
    weight_decay: float | None = None
    pretrain_epochs: int | None = None
    accumulate: int = 1
    subsample: int = 1
    choose_epoch: str = LAST
    validation_share: float = 0.2
    # The rest of ReadOptions.
    key: str | None = None
    fill_gaps: bool = False
    units: str | None = None
    tracks: list[str] | None = None
    folds: int | None = None
    group_by: str | None = None
    # The rest of the recipe.
    warmup_epochs: int | None = None
    average: bool | None = None
    swap: float | None = None
    warp: float | None = None
    class_noise: float | None = None
    # The only classes that were annotated, or the path of a table of each video's.
    labelled: list[str] | None = None

    def __post_init__(self) -> None:
        check_protocol(self.protocol)
        ReadOptions.among(self)
        for name in ("epochs", "batch_size", "learning_rate", "accumulate", "subsample"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise DassError(f"{name} must be positive, not {value}")
        if self.precision not in ("float32", "bfloat16"):
            raise DassError(f"precision must be float32 or bfloat16, not {self.precision!r}")
        for name in ("seed", "weight_decay", "pretrain_epochs", "warmup_epochs", "class_noise"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < math.inf:
                raise DassError(f"{name} must be zero or more, not {value}")
        for name, most in (("swap", 1), ("warp", 2)):
            if not 0 <= (value := getattr(self, name) or 0) <= most:
                raise DassError(f"{name} must lie in 0 to {most}, not {value}")
        if self.labelled == []:
            raise DassError("labelled must name a class or more")
        if self.pretrain_epochs and self.model != "bcn":
            raise DassError(f"only bcn is pretrained, not {self.model}")
        if self.choose_epoch not in EPOCH_CHOICES:
            choices = ", ".join(EPOCH_CHOICES)
            raise DassError(f"choose_epoch must be one of {choices}, not {self.choose_epoch!r}")
        if not 0 < self.validation_share <= 0.5:
            raise DassError(f"validation_share must lie in 0 to 0.5, not {self.validation_share}")


def read_settings(path: Path) -> dict[str, Any]:
    """Fields of TrainConfig from a .toml or .json file, such as a run's run.json.

    A study's `variants` table has such fields under each name. Paths start at the file's folder.
    """
    parse = {".toml": tomllib.loads, ".json": json.loads}.get(path.suffix.lower())
    if parse is None:
        raise DassError(f"{path}: a configuration's name must end in .toml or .json")
    text = read_text(path)
    try:
        content: Any = parse(text)
    except ValueError as error:
        raise DassError(f"{path}: {error}") from error
    if isinstance(content, dict) and "format_version" in content:
        version, content = content["format_version"], _table(content.get("config"), path, "config")
        content = migrated(content, version, path)
    variants = _table(content, path, "the file").pop("variants", None)
    settings = _checked(content, path, "")
    if variants is not None:
        settings["variants"] = {
            name: _checked(own, path, f"variants.{name}.")
            for name, own in _table(variants, path, "variants").items()
        }
    return settings


def _table(content: Any, path: Path, name: str) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise DassError(f"{path}: {name} must be a table of settings")
    return content


def _checked(content: Any, path: Path, prefix: str) -> dict[str, Any]:
    import pydantic

    types: dict[str, Any] = {f.name: f.type for f in fields(TrainConfig)}
    settings = {}
    for written, value in _table(content, path, prefix.rstrip(".")).items():
        name = written.replace("-", "_")
        if name not in types:
            raise DassError(f"{path}: {prefix}{written} is no setting; they are {', '.join(types)}")
        try:
            settings[name] = pydantic.TypeAdapter(types[name]).validate_python(value, strict=True)
        except pydantic.ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Input ")
            raise DassError(f"{path}: {prefix}{written} {cause}, not {value!r}") from error
        if name == "data" or (name == "group_by" and names_a_table(value)):
            settings[name] = str(path.parent / value)
        if name == "labelled" and value:
            settings[name] = [str(path.parent / v) if names_a_table(v) else v for v in value]
    return settings
