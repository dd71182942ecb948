"""The models by name. To add one, write its file with a `ModelSpec`, and list that here."""

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dass.errors import DassError, check_choice

if TYPE_CHECKING:
    from dass.models.segmenter import Segmenter
    from dass.models.spec import ModelSpec, Options

# Specs are imported on first use, so that the command line can list the names without torch.
# A checkpoint that several specs recognise is taken for the last of them.
MODELS = {
    "dass": "dass.models.dass:DASS",
    "dass-source": "dass.models.dass:DASS_SOURCE",
    "mstcn": "dass.models.mstcn:MSTCN",
    "mstcn2": "dass.models.mstcn:MSTCN2",
    "asformer": "dass.models.asformer:SPEC",
    "asrf": "dass.models.asrf:SPEC",
    "bcn": "dass.models.bcn:SPEC",
    "edtcn": "dass.models.edtcn:SPEC",
    "diffact": "dass.models.diffact:SPEC",
    "fact": "dass.models.fact:SPEC",
}
SPARSE_DILATION = 4


def spec_of(name: str) -> "ModelSpec":
    check_choice("model", name, MODELS)
    spec: ModelSpec = pkgutil.resolve_name(MODELS[name])
    return spec


def models_with(feature: Callable[["ModelSpec"], object]) -> str:
    """The names of the models that have a feature, for a message."""
    return ", ".join(name for name in MODELS if feature(spec_of(name)))


def merge_options(earlier: "Options", later: "Options") -> "Options":
    """`later` overrides `earlier`. `sparse` and `first_dilation` count as one option."""
    spellings = {"sparse", "first_dilation"}
    dropped = spellings if spellings & later.keys() else ()
    return {name: value for name, value in earlier.items() if name not in dropped} | later


def resolve_options(name: str, options: "Options") -> "Options":
    """Every option of the model. A run stores them all, so later defaults cannot change it."""
    defaults, options = spec_of(name).options, dict(options)
    if "sparse" in options and "first_dilation" in defaults:
        if "first_dilation" in options or not isinstance(options["sparse"], bool):
            raise DassError("sparse must be true or false, and cannot be given with first_dilation")
        options["first_dilation"] = SPARSE_DILATION if options.pop("sparse") else 1
    for option, value in options.items():
        if option not in defaults:
            others = models_with(lambda spec, own=option: own in spec.options)  # type: ignore[misc]
            raise DassError(
                f"{name} has no option {option!r}{others and f' (only {others} have it)'}; "
                f"its options are {', '.join(defaults)}"
            )
        counts = option.endswith(("_stages", "_layers", "_features")) and option != "later_stages"
        optional = defaults[option] is None or option == "post_features"
        if counts and not (type(value) is int and value > 0) and not (optional and value is None):
            raise DassError(f"{option} must be a positive integer, not {value!r}")
        # A run's JSON turns tuples into lists.
        options[option] = list(value) if isinstance(value, tuple) else value
    if options.get("causal"):
        options.setdefault("priors", False)
    return defaults | options


def build(
    name: str, in_channels: int, n_classes: int, *, multi_label: bool = False, **options: Any
) -> "Segmenter":
    """Makes a model with random weights.

    Args:
        name: One of `MODELS`, such as "dass" or "mstcn".
        in_channels: The number of features in each frame.
        n_classes: The number of classes.
        multi_label: Whether each class has a track of its own, so that classes may overlap.
        **options: Changes to the model's defaults, such as `n_layers=8`.

    Returns:
        A module that takes features as (batch, in_channels, frames), and returns an `Output`.
    """
    spec, options = spec_of(name), resolve_options(name, options)
    if multi_label and not spec.takes_multi_label:
        raise DassError(
            f"{name} gives each frame one class; with --multi-label choose one of "
            f"{models_with(lambda spec: spec.takes_multi_label)}"
        )
    return spec.construct(
        in_channels, n_classes, **options | ({"multi_label": True} if multi_label else {})
    )
