"""The named models, as options of `MultiStageTCN`."""

from typing import Any

from dass.errors import DassError
from dass.models.multi_stage import MultiStageTCN

_SHARED = {"n_stages": 4, "n_layers": 10, "n_features": 64, "dropout": 0.5}
MODELS: dict[str, dict[str, Any]] = {
    "dass": {
        **_SHARED,
        "first_stage": "local",
        "first_dilation": 4,
        "input_dropout": 0.5,
        "window": 151,
        "scale": "mean",
    },
    "mstcn": {**_SHARED, "first_dilation": 1, "input_dropout": 0.0},
}


def resolve_options(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Every option of the model. A run stores them all, so later defaults cannot change it."""
    if name not in MODELS:
        raise DassError(f"unknown model {name!r}; choose from {', '.join(MODELS)}")
    for option in options:
        if option not in MODELS[name]:
            raise DassError(f"{name} has no option {option!r}; it has {', '.join(MODELS[name])}")
    return MODELS[name] | options


def build(name: str, in_channels: int, n_classes: int, **options: Any) -> MultiStageTCN:
    options = resolve_options(name, options)
    for size in ("n_stages", "n_layers", "n_features"):
        if not isinstance(options[size], int) or options[size] < 1:
            raise DassError(f"{size} must be a positive integer, not {options[size]!r}")
    stages = [options.pop("first_stage", "dilated")] + ["dilated"] * (options.pop("n_stages") - 1)
    return MultiStageTCN(
        in_channels, n_classes, stages, dilated_n_layers=options.pop("n_layers"), **options
    )
