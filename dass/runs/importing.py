"""Makes a run folder from a checkpoint that other code wrote."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dass.data.classes import read_mapping
from dass.errors import DassError
from dass.files import locked
from dass.models.importing import KINDS, import_model
from dass.models.peer_keys import recognise
from dass.runs.config import TrainConfig
from dass.runs.folder import Checkpoint, RunFolder, RunRecord
from dass.training.recipes import resolve_config


def import_run(
    checkpoint: Path | str,
    mapping: Path | str,
    out: Path | str,
    *,
    model: str | None = None,
    options: dict[str, Any] | None = None,
    post_processor: Path | str | None = None,
    fps: float | None = None,
    subsample: int = 1,
    overwrite: bool = False,
) -> RunRecord:
    """`model` is by default recognised from the keys. Bad input changes nothing on disk."""
    checkpoint, folder, options = Path(checkpoint), RunFolder(out), dict(options or {})
    folder.check_available(reuse=overwrite)
    classes, state = read_mapping(Path(mapping)).names, read_state_dict(checkpoint)
    model = model or recognise(list(state))
    if model is None:
        first = next(iter(state))
        raise DassError(f"{checkpoint}: holds none of {', '.join(KINDS)}; it starts with {first!r}")
    if post_processor is not None:
        options["post_processor"] = read_state_dict(Path(post_processor))
    try:
        with torch.random.fork_rng(devices=[]):
            imported = import_model(state, model, **options)
    except DassError as error:
        raise DassError(f"{checkpoint}: {error}") from error
    if imported.classes != len(classes):
        raise DassError(
            f"{mapping}: has {len(classes)} classes, but {checkpoint} has {imported.classes}"
        )

    config = TrainConfig("", model=model, options=imported.options, fps=fps, subsample=subsample)
    config = dataclasses.replace(resolve_config(config), standardize=False, average=False)
    record = RunRecord(config, classes, imported.channels, {}, checkpoint.name)
    with locked(folder.path):
        folder.check_available(reuse=overwrite)
        folder.start(record, keep_checkpoint=False)
        folder.write_checkpoint(Checkpoint([], imported.model.state_dict(), {}, {}))
    return record


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Never runs code from the file. The weights may be under a key, beside an optimiser's."""
    if not path.is_file():
        raise DassError(f"{path}: no such file")
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        # A damaged pickle can raise nearly anything.
        raise DassError(
            f"{path}: not a whole PyTorch file that holds only tensors; it may be cut short, or "
            "hold a model where model.state_dict() is needed"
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
