"""The settings of a segmentation run, and the files that hold them."""

import json
import math
import tomllib
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from annotated_types import Ge, Gt, Le, MinLen

from dass.data.options import ReadOptions
from dass.errors import DassError
from dass.files import names_a_table, read_text
from dass.metrics.scores import PROTOCOLS
from dass.models.registry import MODELS
from dass.settings import (
    DATA_FLAGS,
    DATA_FOLDER,
    MODEL_FLAGS,
    SCORING_FLAGS,
    TRAINING_FLAGS,
    Count,
    NonNegative,
    Positive,
    Whole,
    seed_setting,
    setting,
)

LAST, VALIDATION, TEST = EPOCH_CHOICES = ("last", "validation", "test")
OPTION_HELP = "A model option, such as n_layers=8. Repeatable."

# Versions 2, 4, 5 and 6 only add fields, whose defaults are what earlier runs did.
FORMAT_VERSION = 8
_ABSENT_BEFORE_7 = {"crop": 0.0, "adapt": False, "subsample": 1}
_ABSENT_BEFORE_3 = {
    "swap": 0.0,
    "warp": 0.0,
    "class_noise": 0.0,
    "average": False,
    "warmup_epochs": 0,
}


def _from_recipe(text: str) -> Any:
    return setting(None, f"{text} By default as in the model's recipe.", TRAINING_FLAGS)


@dataclass(frozen=True)
class TrainConfig(ReadOptions):
    """Everything that decides a run's weights and scores. Each field's text describes it.

    It also takes the keywords of `ReadOptions`. A wrong name, type or value raises a DassError.
    """

    data: str = field(metadata=DATA_FOLDER)
    split: Whole | Literal["all"] = setting(
        1, "Which split's train and test lists to use, or all to train on every video.", DATA_FLAGS
    )
    model: str = setting("dass", f"One of {', '.join(MODELS)}.", MODEL_FLAGS, choices=MODELS)
    options: dict[str, Any] = setting({}, OPTION_HELP, MODEL_FLAGS, flag="--option")
    epochs: Count | None = _from_recipe("Passes over the training videos.")
    seed: Whole = seed_setting()
    learning_rate: Positive | None = _from_recipe("Adam's learning rate at the start.")
    batch_size: Count | None = _from_recipe("Videos in a batch, grouped by length.")
    precision: str = setting(
        "float32",
        "float32, or bfloat16 products with float32 weights.",
        TRAINING_FLAGS,
        choices=("float32", "bfloat16"),
    )
    standardize: bool | None = _from_recipe("Scale each channel to mean 0 and deviation 1.")
    _: KW_ONLY
    init: str | None = setting(
        None,
        "A run to fine-tune. Its model and weights are the start, and the classes may differ.",
        TRAINING_FLAGS,
        is_path=bool,
    )
    weight_decay: NonNegative | None = _from_recipe("Adam's weight decay.")
    warmup_epochs: Whole | None = _from_recipe("Epochs at the start at a quarter of the rate.")
    pretrain_epochs: Whole | None = _from_recipe("Epochs of pretraining, for BCN's barriers.")
    average: bool | None = _from_recipe("Predict with a running average of the weights.")
    swap: Annotated[float, Ge(0), Le(1)] | None = _from_recipe(
        "The chance that a training segment is swapped for another of its class."
    )
    warp: Annotated[float, Ge(0), Le(2)] | None = _from_recipe(
        "Training videos are sped up and slowed down by a factor of up to exp(warp)."
    )
    class_noise: NonNegative | None = _from_recipe(
        "The largest strength of the noise that mixes other classes into training features."
    )
    crop: Annotated[float, Ge(0), Le(1)] | None = _from_recipe(
        "The chance that a step trains on a random stretch of its video."
    )
    adapt: bool | None = _from_recipe(
        "Choose the epochs, subsampling, augmentation, input dropout and sparse sampling from the "
        "training data, unless they are given."
    )
    accumulate: Count = setting(1, "Batches whose gradients make one step.", TRAINING_FLAGS)
    subsample: Count | None = _from_recipe(
        "Run the model on every Nth frame. Predictions still cover every frame."
    )
    max_frames: Whole | None = _from_recipe(
        "Longer training videos are cut into windows of at most this many frames; 0 for never."
    )
    labelled: Annotated[list[str], MinLen(1)] | None = setting(
        None,
        "For partly labelled data: a class that was annotated (repeatable), or a .csv file that "
        "lists each video with its annotated classes.",
        DATA_FLAGS,
        is_path=names_a_table,
    )
    choose_epoch: str = setting(
        LAST,
        "Which epoch to keep: last, the best on validation videos (validation), or the best on "
        "the test videos (test), which inflates the scores.",
        SCORING_FLAGS,
        choices=EPOCH_CHOICES,
    )
    validation_share: Annotated[float, Gt(0), Le(0.5)] = setting(
        0.2, "The share of training videos held out by --choose-epoch validation.", SCORING_FLAGS
    )
    protocol: str = setting(
        "mstcn",
        "Where F1 ends the last segment: at T (mstcn), or at T-1 as MS-TCN++, ASFormer and ASRF "
        "do (legacy).",
        SCORING_FLAGS,
        choices=PROTOCOLS,
    )


def migrated_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    """The settings that an earlier release stored, in today's format."""
    if version < 8:
        config = {"poses": False, "max_frames": 0} | config
    if version < 7:
        config = _ABSENT_BEFORE_7 | config
    if version < 3:
        config = _ABSENT_BEFORE_3 | config
        if config.get("model") == "dass" and isinstance(config.get("options"), dict):
            config["options"] = {"priors": False} | config["options"]
    # Up to 0.5.0, runs trained on values of the wrong type, and treated them like this.
    loose = {"standardize": bool, "average": bool, "fill_gaps": bool, "warmup_epochs": math.ceil}
    return config | {
        k: cast(Any, loose[k])(v) for k, v in config.items() if k in loose and v is not None
    }


def check_version(version: Any, newest: int, path: Path) -> None:
    if version not in range(1, newest + 1):
        raise DassError(
            f"{path}: has format version {version}, and this release reads up to {newest}; "
            "upgrade dass"
        )


def read_settings(path: Path) -> dict[str, Any]:
    """Reads settings from a .toml or .json file, such as a run's run.json.

    Args:
        path: The file. Paths in it are relative to its folder.

    Returns:
        Keywords for `TrainConfig`. A study's file also gives `variants`, with such keywords under
        each variant's name.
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
        check_version(version, FORMAT_VERSION, path)
        content = migrated_config(content, version)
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
    values = {k.replace("-", "_"): v for k, v in _table(content, path, prefix.rstrip(".")).items()}
    try:
        return TrainConfig.checked(values, path.parent)
    except DassError as error:
        raise DassError(f"{path}: {prefix}{error}") from error
