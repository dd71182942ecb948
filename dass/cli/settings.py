"""Groups of flags that several commands share. A flag that is not given is None."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from dass.cli import common
from dass.errors import DassError

_RECIPE = "By default as the model's recipe has it."


def _flag(kind: type, panel: str, text: str, *names: str, **options: Any) -> Any:
    return Annotated[kind | None, typer.Option(*names, help=text, rich_help_panel=panel, **options)]


_files = functools.partial(_flag, panel="Reading the files")
_model = functools.partial(_flag, panel="The model")
_training = functools.partial(_flag, panel="Training")
_scoring = functools.partial(_flag, panel="Scoring")

FEATURES = {
    "layout": _files(
        str, text="channels-first or frames-first, where the features' shape cannot tell."
    ),
    "key": _files(str, text="The features' array, in a file that holds several."),
    "fill_gaps": _files(bool, text="Interpolate missing values, such as a hidden body part's."),
    "fps": _files(float, text="Feature frames per second, for labels and predictions in seconds."),
}
LABELS = {
    "units": _files(
        str,
        text="Of segments, where a file cannot tell: frames (from 0, the end excluded), "
        "frames-inclusive, frames-from-1 or seconds.",
    ),
    "track": _files(list[str], text="The ELAN tier or BORIS subject to read. Repeatable."),
    "background": common.Background,
}
GROUP_BY_HELP = (
    "Keeps subjects apart: a regular expression that finds one in a video's name, or a .csv file "
    "of videos and subjects."
)
FOLDS = {
    "folds": _files(int, text="How many splits to make, in a folder that has none. By default 5."),
    "group_by": _files(str, text=GROUP_BY_HELP),
}
TRAINING = {
    "config": _training(Path, text="A .toml or .json file of settings. Flags override it."),
    "option": _model(
        list[str], text="A model option, such as n_layers=8. Repeatable.", metavar="NAME=VALUE"
    ),
    "sparse": _model(
        bool, text="Sparse sampling: the first stage starts at dilation 4. On for dass."
    ),
    "attention": _model(str, text="In the first stage: none, local (LTAM), global (GTAM) or both."),
    "causal": _model(
        bool, text="See no later frame, so that the model can stream. It has no attention."
    ),
    "epochs": _training(int, text=f"Passes over the training videos. {_RECIPE}"),
    "seed": _training(int, text="Decides the weights, order and dropout. By default 0."),
    "learning_rate": _training(float, text=f"Adam's first step size. {_RECIPE}"),
    "weight_decay": _training(float, text=f"Adam's. {_RECIPE}"),
    "warmup_epochs": _training(int, text="First epochs at a quarter of the rate. 1 for dass."),
    "average": _training(bool, text="Predict with a running average of the weights. On for dass."),
    "swap": _training(float, text="Chance that a segment is replaced by a like one. 0.5 for dass."),
    "warp": _training(float, text="The pace varies by a factor of up to exp(this). 0.5 for dass."),
    "class_noise": _training(float, text="Most confusion added between classes. 1.5 for dass."),
    "pretrain_epochs": _training(
        int, text="For bcn's barriers. By default as published, or fewer with --epochs."
    ),
    "batch_size": _training(int, text="Videos in one pass, of like lengths. By default 1."),
    "accumulate": _training(int, text="Batches whose gradients make one step. By default 1."),
    "subsample": _training(
        int, text="Run on every Nth frame. Predictions and scores cover them all."
    ),
    "precision": _training(
        str, text="float32, or bfloat16 products with float32 weights, for GPUs."
    ),
    "standardize": _training(
        bool, text="Scale each channel by its training mean and spread. On for dass."
    ),
    "choose_epoch": _scoring(
        str, text="last (the default), validation, or test, which tables then say."
    ),
    "validation_share": _scoring(
        float, text="Of the training videos, for validation. By default 0.2."
    ),
    "protocol": _scoring(str, text=common.PROTOCOL_HELP),
}


def with_flags(*groups: dict[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds them to a command, which gets those that were given as its first argument."""
    flags = {name: kind for group in groups for name, kind in group.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in flags}
            given["tracks"] = given.pop("track", None)
            command({k: v for k, v in given.items() if v not in (None, [])}, **arguments)

        _, *own = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in flags.items()
        ]
        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
        return run

    return decorate


def from_file_and_flags(
    flags: dict[str, Any], **more: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each as fields of TrainConfig."""
    from dass.training import read_settings

    flags = flags | {name: value for name, value in more.items() if value is not None}
    stored = read_settings(flags.pop("config")) if "config" in flags else {}
    flags["options"] = common.parse_options(flags.pop("option", None))
    flags["options"] |= {k: flags.pop(k) for k in ("sparse", "attention", "causal") if k in flags}
    if "data" not in stored | flags:
        raise DassError("name the DATA folder, as an argument or in the --config file")
    return stored, flags


def merged(*layers: dict[str, Any]) -> dict[str, Any]:
    """Later ones override earlier ones, and a model's options do so one by one."""
    settings: dict[str, Any] = {"options": {}}
    for layer in layers:
        options = dict(settings["options"])
        # Two spellings of one option.
        for name, other in (("sparse", "first_dilation"), ("first_dilation", "sparse")):
            if name in layer.get("options", {}):
                options.pop(other, None)
        settings |= layer | {"options": options | layer.get("options", {})}
    return settings
