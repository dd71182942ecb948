"""Opens other code's weights. Sizes come from the shapes."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from dass.errors import DassError, one_line
from dass.models.bcn import PRESETS
from dass.models.multi_stage import FIRST_DILATIONS
from dass.models.peer_keys import translate
from dass.models.registry import build, resolve_options
from dass.models.segmenter import Segmenter

State = dict[str, torch.Tensor]
Options = dict[str, Any]


class Imported(NamedTuple):
    model: Segmenter
    options: Options  # for `build`
    channels: int
    classes: int


def import_state_dict(state: Mapping[str, Any], kind: str, **options: Any) -> Segmenter:
    """A model that holds `state`. `options` gives only what the weights cannot tell."""
    return import_model(state, kind, **options).model


def import_model(state: Mapping[str, Any], kind: str, /, **options: Any) -> Imported:
    if kind not in _READERS:
        raise DassError(f"cannot import {kind!r}; choose from {', '.join(_READERS)}")
    read_options, known = _READERS[kind]
    if unknown := sorted(set(options) - set(known)):
        takes = f"only {', '.join(known)}" if known else "no options"
        raise DassError(f"importing {kind} takes {takes}, not {unknown[0]!r}")
    try:
        ours = {translate(key, kind): torch.as_tensor(value) for key, value in state.items()}
        ours.pop("", None)
        for key, value in (options.pop("post_processor", None) or {}).items():
            ours[f"post_processor.{key.removeprefix('module.')}"] = torch.as_tensor(value)
        options = resolve_options(kind, read_options(ours, **options))
        entrance = "stage1.enc1.weight" if "stage1.enc1.weight" in ours else "stage1.conv_in.weight"
        channels, classes = ours[entrance].shape[1], _width(ours, "stage1.conv_out")
        model = build(kind, channels, classes, **options)
        # The peers do not store their losses' weights.
        model.load_state_dict(dict(model.named_buffers()) | ours)
    except DassError:
        raise
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = one_line(error)
        raise DassError(f"these are not {kind} weights: {type(error).__name__}: {cause}") from error
    return Imported(model, options, channels, classes)


def _count(state: State, prefix: str) -> int:
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.")
    return len({match[1] for key in state if (match := pattern.match(key))})


def _width(state: State, convolution: str) -> int:
    return len(state[f"{convolution}.weight"])


def _sizes(state: State) -> Options:
    return {
        "n_stages": 1 + _count(state, "stages"),
        "n_layers": _count(state, "stages.0.layers") or _count(state, "stage1.layers") or 1,
        "n_features": _width(state, "stage1.conv_in"),
    }


def _mstcn2(state: State) -> Options:
    return _sizes(state) | {"first_layers": _count(state, "stage1.layers") or 1}


def _asformer(state: State, window: str = "released") -> Options:
    _check_choice("window", window, ("released", "corrected"))
    return _sizes(state) | {
        "key_features": _width(state, "stage1.layers.0.key_conv"),
        "value_features": _width(state, "stage1.layers.0.value_conv"),
        "window": window,
    }


def _asrf(state: State) -> Options:
    return _sizes(state) | {"n_boundary_stages": 1 + _count(state, "boundary_stages")}


def _bcn(state: State, dataset: str | None = None, **pooling: Any) -> Options:
    _check_choice("dataset", dataset, tuple(PRESETS))
    has_post = "post_processor.conv1.weight" in state
    if has_post and dataset == "gtea":
        raise DassError("BCN has no post-processor on gtea")
    return _sizes(state) | {
        "dataset": dataset,
        "barrier_features": _width(state, "barriers.conv_in"),
        "post_features": _width(state, "post_processor.conv1") if has_post else None,
        **pooling,
    }


def _edtcn(state: State, stage: str = "stage1") -> Options:
    return {
        "kernel_size": state[f"{stage}.enc1.weight"].shape[2],
        "mid_channels": [_width(state, f"{stage}.enc1"), _width(state, f"{stage}.enc2")],
    }


def _dass(
    state: State, first_stage: str | None = None, first_dilation: int | None = None
) -> Options:
    if first_stage is None and "stage1.enc1.weight" in state:
        first_stage = "ed"
    if first_stage is None and "stage1.layers.0.conv_fusion.weight" in state:
        first_stage = "dual"
    _check_choice("first_stage", first_stage, tuple(FIRST_DILATIONS))
    assert first_stage is not None
    if first_dilation is None:
        first_dilation = FIRST_DILATIONS[first_stage]
        # These kinds reach the same dilation as the later stages.
        if first_stage in ("local", "att", "dilated") and _count(state, "stages.0.layers"):
            left_out = _count(state, "stages.0.layers") - _count(state, "stage1.layers")
            first_dilation = 2 ** max(0, left_out)
    if not isinstance(first_dilation, int) or first_dilation.bit_count() != 1:
        raise DassError(f"first_dilation must be a power of two, not {first_dilation!r}")
    stages = ["stage1", *(f"stages.{index}" for index in range(_count(state, "stages")))]
    options: Options = {
        "first_stage": first_stage,
        "first_dilation": first_dilation,
        "scale": None,
        "priors": "priors.typical_length" in state,
        "n_stages": len(stages),
        "later_stages": ["ed" if f"{s}.enc1.weight" in state else "dilated" for s in stages[1:]],
    }
    for stage in stages:
        if f"{stage}.enc1.weight" in state:
            options |= _edtcn(state, stage)
        elif stage == "stage1":
            options["n_features"] = _width(state, "stage1.conv_in")
            layers = _count(state, "stage1.layers") + first_dilation.bit_length() - 1
            options["first_layers"] = layers
        else:
            options["n_features"] = _width(state, f"{stage}.conv_in")
            options["n_layers"] = _count(state, f"{stage}.layers")
    return options


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise DassError(
            f"the weights cannot tell their {name}; give it as one of {', '.join(choices)}"
            + ("" if value is None else f", not {value!r}")
        )


# Each kind's reader, and the options that it takes.
_READERS: dict[str, tuple[Callable[..., Options], tuple[str, ...]]] = {
    "dass": (_dass, ("first_stage", "first_dilation")),
    "mstcn": (_sizes, ()),
    "mstcn2": (_mstcn2, ()),
    "asformer": (_asformer, ("window",)),
    "asrf": (_asrf, ()),
    "bcn": (_bcn, ("dataset", "num_soft_lbp", "use_lbp", "post_processor")),
    "edtcn": (_edtcn, ()),
}
KINDS = tuple(_READERS)
