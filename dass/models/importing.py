"""Builds a model from the weights that its original code saved. Sizes come from their shapes."""

import inspect
import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dass.errors import DassError, one_line
from dass.files import read_text
from dass.models.registry import MODELS, build, models_with, resolve_options, spec_of
from dass.models.segmenter import Segmenter
from dass.models.spec import Options, unwrapped


class Imported(NamedTuple):
    model: Segmenter
    options: Options  # for `build`
    channels: int
    classes: int
    guesses: list[str]  # a line for each option that neither the weights nor the user gave

    def warn(self) -> None:
        for line in self.guesses:
            warnings.warn(line, stacklevel=3)


def import_state_dict(state: Mapping[str, Any], kind: str, **options: Any) -> Segmenter:
    """Makes a model that holds the weights of the original code's checkpoint.

    Args:
        state: The original model's state dict.
        kind: The model's name, such as "mstcn".
        **options: What the weights do not show, such as ASFormer's `window` or BCN's `dataset`.
            Each one that is left to its default causes a warning. DiffAct and FACT take `config`,
            which has the authors' settings as a dict or a JSON file.

    Returns:
        The model, which gives the original's outputs.
    """
    imported = import_model(state, kind, **options)
    imported.warn()
    return imported.model


def import_model(
    state: Mapping[str, Any], kind: str, mapped: int | None = None, /, **given: Any
) -> Imported:
    """`mapped` is the number of classes in a mapping, for weights that do not show it."""
    if kind not in MODELS or (peer := spec_of(kind).peer) is None:
        raise DassError(f"cannot import {kind!r}; choose from {importable_models()}")
    _, *known = inspect.signature(peer.read_options).parameters
    if peer.read_config:
        known = ["config", *known[:-1], *spec_of(kind).options]
    if unknown := sorted(set(given) - set(known)):
        takes = f"only {', '.join(known)}" if known else "no options"
        raise DassError(f"importing {kind} takes {takes}, not {unknown[0]!r}")
    try:
        ours = {peer.translate(key): value for key, value in unwrapped(state).items()}
        ours.pop("", None)
        if peer.read_config and (config := given.pop("config", None)) is not None:
            given = _from_config(config, peer.read_config) | given
        options = resolve_options(kind, peer.read_options(ours, **given))
        channels, classes = peer.read_widths(ours, given)
        if not (classes := classes or mapped):
            raise DassError("the weights do not show the number of classes; give n_classes")
        model = build(kind, channels, classes, **options)
        # The original codes do not store their losses' weights.
        model.load_state_dict(dict(model.named_buffers()) | ours)
    except DassError:
        raise
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = one_line(error)
        raise DassError(f"these are not {kind} weights: {type(error).__name__}: {cause}") from error
    guesses = [
        f"the weights do not show {kind}'s option {name}, so {name}={_spelled(options.get(name))} "
        f"is assumed; it may also be {others}"
        for name, others in peer.guesses(options).items()
        if name not in given
    ]
    return Imported(model, options, channels, classes, guesses)


def _from_config(config: Any, read: Callable[[Mapping[str, Any]], Options]) -> Options:
    """`config` is a dict, or the path of a JSON file. The settings may be under `args`."""
    source = config if isinstance(config, str | Path) else "config"
    text = read_text(Path(config)) if isinstance(config, str | Path) else None
    try:
        settings = config if text is None else json.loads(text)
        if not (options := read({**settings, **settings.get("args", {})})):
            raise ValueError("it has none of them")
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise DassError(f"{source}: does not hold this model's settings: {cause}") from error
    return options


def _spelled(value: object) -> str:
    """As --option takes it."""
    return json.dumps(value).strip('"')


def recognise(state: Mapping[str, Any]) -> str | None:
    """The name of the model whose original code saves these keys."""
    keys = list(unwrapped(state))
    peers = {name: spec_of(name).peer for name in reversed(MODELS)}
    return next((name for name, peer in peers.items() if peer and peer.recognises(keys)), None)


def importable_models() -> str:
    return models_with(lambda spec: spec.peer)


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Reads the weights, which may be nested under a key. It never runs code from the file."""
    if not path.is_file():
        raise DassError(f"{path}: no such file")
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        # A damaged pickle can raise nearly anything.
        raise DassError(
            f"{path}: cannot be read as a PyTorch file of tensors; it may be cut short, or "
            "hold a whole model where model.state_dict() is needed"
        ) from error
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    entries = content.items() if isinstance(content, dict) else ()
    if not entries or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in entries):
        raise DassError(f"{path}: holds no state dict of names and tensors")
    for name, tensor in entries:
        if not tensor.isfinite().all():
            raise DassError(f"{path}: {name} holds NaN or infinity")
    return dict(entries)
