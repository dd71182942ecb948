"""What a model declares about itself: its options, its recipe and its authors' checkpoints."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dass.errors import DassError
from dass.models.segmenter import Recipe, Segmenter

Options = dict[str, Any]
StateDict = dict[str, Tensor]

# The default sizes of MS-TCN, which most models share.
SIZES = {"n_stages": 4, "n_layers": 10, "n_features": 64, "dropout": 0.5}


def count_modules(state: StateDict, prefix: str) -> int:
    """The length of the module list at `prefix`."""
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.")
    return len({match[1] for key in state if (match := pattern.match(key))})


def out_channels(state: StateDict, convolution: str) -> int:
    return len(state[f"{convolution}.weight"])


def read_sizes(state: StateDict) -> Options:
    layers = count_modules(state, "stages.0.layers") or count_modules(state, "stage1.layers")
    return {
        "n_stages": 1 + count_modules(state, "stages"),
        "n_layers": layers or 1,
        "n_features": out_channels(state, "stage1.conv_in"),
    }


def unwrapped(state: Mapping[str, Any]) -> StateDict:
    """Without the prefix that DataParallel adds."""
    return {key.removeprefix("module."): torch.as_tensor(value) for key, value in state.items()}


def has_key(keys: Iterable[str], pattern: str) -> bool:
    return any(re.match(pattern, key) for key in keys)


def check_given(name: str, value: Any, choices: Collection[str]) -> None:
    """For an option that the user must give when importing."""
    if value not in tuple(choices):
        raise DassError(
            f"the weights do not show the model's {name}; give it as one of {', '.join(choices)}"
            + ("" if value is None else f", not {value!r}")
        )


@dataclass(frozen=True)
class PeerFormat:
    """How the checkpoints of the model's original code map onto ours."""

    # Whether a checkpoint with these keys is this model's.
    recognises: Callable[[list[str]], bool]
    # Regular expressions and replacements, applied in turn. A key that becomes empty is dropped.
    renames: Sequence[tuple[str, str]]
    # Gives the options from the renamed weights. Its other parameters are the user's to give.
    read_options: Callable[..., Options] = read_sizes
    # From a model's options: the parameters whose defaults are guesses, with their other values.
    guesses: Callable[[Options], Mapping[str, str]] = lambda options: {}

    def translate(self, key: str) -> str:
        for pattern, replacement in self.renames:
            key = re.sub(pattern, replacement, key)
        return key


@dataclass(frozen=True)
class ModelSpec:
    # Called with the input's channels, the number of classes, and every option as a keyword.
    construct: Callable[..., Segmenter]
    options: Options  # every option, with its default
    # Or a function of the options and of the number of epochs, if one was asked for.
    recipe: Recipe | Callable[[Options, int | None], Recipe] = field(default_factory=Recipe)
    peer: PeerFormat | None = None
    # Whether its loss is MS-TCN's, which has a form for partly labelled data.
    takes_partial_labels: bool = False
    # Whether `construct` takes multi_label=True, for classes that may overlap.
    takes_multi_label: bool = False
