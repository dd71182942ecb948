"""Opens other code's weights. Their key names are translated here and nowhere else."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from dass.errors import DassError
from dass.models.multi_stage import FIRST_DILATIONS, MultiStageTCN
from dass.models.recipes import build

State = dict[str, torch.Tensor]


def import_state_dict(state: Mapping[str, Any], kind: str, **options: Any) -> MultiStageTCN:
    """A model that holds `state`. Sizes come from the shapes; `options` gives only the rest."""
    importers = {"dass": _import_dass, "mstcn": _import_mstcn}
    if kind not in importers:
        raise DassError(f"cannot import {kind!r}; choose from {', '.join(importers)}")
    tensors = {key: torch.as_tensor(value) for key, value in state.items()}
    return importers[kind](tensors, **options)


def _import_mstcn(state: State) -> MultiStageTCN:
    state = {key.replace("conv_1x1", "conv_in"): value for key, value in state.items()}
    return _fill("mstcn", state, first_dilation=1)


def _import_dass(
    state: State, first_stage: str = "local", first_dilation: int | None = None
) -> MultiStageTCN:
    if first_stage not in FIRST_DILATIONS:
        raise DassError(f"first_stage must be {' or '.join(FIRST_DILATIONS)}, not {first_stage!r}")
    state = {
        key if key.startswith("stage") else f"stage1.{key}": value
        for key, value in state.items()
        if key not in ("pe.pe", "pe1.pe")
    }
    first_dilation = first_dilation or FIRST_DILATIONS[first_stage]
    return _fill("dass", state, first_dilation, first_stage=first_stage, scale=None)


def _fill(name: str, state: State, first_dilation: int, **options: Any) -> MultiStageTCN:
    try:
        n_features, in_channels, _ = state["stage1.conv_in.weight"].shape
        model = build(
            name,
            in_channels,
            len(state["stage1.conv_out.weight"]),
            n_stages=1 + _count(state, "stages"),
            n_layers=_count(state, "stage1.layers") + first_dilation.bit_length() - 1,
            n_features=n_features,
            first_dilation=first_dilation,
            **options,
        )
        model.load_state_dict(state)
    except (KeyError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise DassError(f"these are not {name} weights: {type(error).__name__}: {cause}") from error
    return model


def _count(state: State, prefix: str) -> int:
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.")
    return len({match[1] for key in state if (match := pattern.match(key))})
