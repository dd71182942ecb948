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


def read_widths(state: StateDict, given: Options) -> tuple[int, int | None]:
    """The numbers of input channels and of classes."""
    entrance = "stage1.enc1.weight" if "stage1.enc1.weight" in state else "stage1.conv_in.weight"
    return state[entrance].shape[1], out_channels(state, "stage1.conv_out")


def with_preset(presets: Mapping[str, Options], options: Options) -> Options:
    """Gives each option that is None the value of the preset that the option `dataset` names."""
    if (dataset := options["dataset"]) not in tuple(presets):
        raise ValueError(f"dataset must be one of {', '.join(presets)}, not {dataset!r}")
    return presets[dataset] | {name: value for name, value in options.items() if value is not None}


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
    # From the renamed weights and what the user gave. The classes are None if neither shows them.
    read_widths: Callable[[StateDict, Options], tuple[int, int | None]] = read_widths
    # Turns the authors' own settings into options, if the import takes them as `config`. It then
    # takes the model's options too.
    read_config: Callable[[Mapping[str, Any]], Options] | None = None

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
