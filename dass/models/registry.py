"""The named models and their options. dass/training/recipes.py says how each is trained."""

from collections.abc import Callable
from typing import Any

from dass.errors import DassError
from dass.models.asformer import ASFormer
from dass.models.asrf import ASRF
from dass.models.bcn import BCN
from dass.models.edtcn import EDTCN, KERNEL_SIZE, MID_CHANNELS
from dass.models.multi_stage import MultiStageTCN
from dass.models.segmenter import Segmenter

_SPARSE_DILATION = 4
_SIZES = {"n_stages": 4, "n_layers": 10, "n_features": 64, "dropout": 0.5}
# What DASS changes in a first stage, all off.
_FIRST_STAGE = {
    "first_dilation": 1,
    "input_dropout": 0.0,
    "attention": "none",
    "window": 151,
    "scale": "mean",
}
_SOURCE = {
    **_SIZES,
    **_FIRST_STAGE,
    "first_stage": "local",
    "first_dilation": None,
    "input_dropout": 0.5,
    "attention": None,
    "scale": None,
    "first_layers": None,
    "later_stages": "dilated",
    "kernel_size": 15,
    "mid_channels": list(MID_CHANNELS),
    "causal": False,
    "priors": False,
}
MODELS: dict[str, dict[str, Any]] = {
    "dass": {
        **_SOURCE,
        "n_stages": 2,
        "first_dilation": _SPARSE_DILATION,
        "scale": "mean",
        "priors": True,
    },
    "dass-source": _SOURCE,
    "mstcn": {**_SIZES, **_FIRST_STAGE, "causal": False, "priors": False},
    "mstcn2": {**_SIZES, **_FIRST_STAGE, "first_layers": 11, "priors": False},
    "asformer": {
        **_SIZES,
        "key_features": None,
        "value_features": None,
        "window": "released",
        "channel_dropout": 0.3,
    },
    "asrf": {**_SIZES, **_FIRST_STAGE, "n_boundary_stages": None},
    "bcn": {
        **_SIZES,
        **_FIRST_STAGE,
        "dataset": "50salads",
        "n_stages": 3,
        "n_layers": None,
        "n_features": 256,
        "barrier_features": 256,
        "post_features": 512,
        "use_lbp": True,
        "num_soft_lbp": 1,
    },
    "edtcn": {"kernel_size": KERNEL_SIZE, "mid_channels": list(MID_CHANNELS), "dropout": 0.3},
}


def resolve_options(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Every option of the model. A run stores them all, so later defaults cannot change it."""
    if name not in MODELS:
        raise DassError(f"unknown model {name!r}; choose from {', '.join(MODELS)}")
    defaults, options = MODELS[name], dict(options)
    if "sparse" in options and "first_dilation" in defaults:
        if "first_dilation" in options or not isinstance(options["sparse"], bool):
            raise DassError("sparse must be true or false, and stands in place of first_dilation")
        options["first_dilation"] = _SPARSE_DILATION if options.pop("sparse") else 1
    for option, value in options.items():
        if option == "causal" and option not in defaults:
            raise DassError(f"{name} sees later frames; only dass and mstcn can be causal")
        if option not in defaults:
            raise DassError(f"{name} has no option {option!r}; it has {', '.join(defaults)}")
        counts = option.endswith(("_stages", "_layers", "_features")) and option != "later_stages"
        optional = defaults[option] is None or option == "post_features"
        if counts and not (type(value) is int and value > 0) and not (optional and value is None):
            raise DassError(f"{option} must be a positive integer, not {value!r}")
        # As they will come back from a run's JSON.
        options[option] = list(value) if isinstance(value, tuple) else value
    if options.get("causal"):
        options.setdefault("priors", False)
    return defaults | options


def build(name: str, in_channels: int, n_classes: int, **options: Any) -> Segmenter:
    options = resolve_options(name, options)
    if name == "mstcn2":
        options["first_stage"] = "dual"
    constructor: Callable[..., Segmenter] = _CONSTRUCTORS.get(name, _multi_stage)
    return constructor(in_channels, n_classes, **options)


def _multi_stage(
    in_channels: int,
    n_classes: int,
    *,
    n_stages: int,
    n_layers: int,
    first_stage: str = "dilated",
    later_stages: str | list[str] = "dilated",
    **options: Any,
) -> MultiStageTCN:
    later = [later_stages] * (n_stages - 1) if isinstance(later_stages, str) else later_stages
    if len(later) != n_stages - 1:
        raise ValueError(f"later_stages must name {n_stages - 1} stages, not {later}")
    return MultiStageTCN(
        in_channels, n_classes, [first_stage, *later], dilated_n_layers=n_layers, **options
    )


_CONSTRUCTORS: dict[str, Callable[..., Segmenter]] = {
    "asformer": ASFormer,
    "asrf": ASRF,
    "bcn": BCN,
    "edtcn": EDTCN,
}
