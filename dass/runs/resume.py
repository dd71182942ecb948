"""Whether a stored run may be continued, and which settings it passes on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dass.errors import DassError
from dass.models.registry import merge_options
from dass.runs.config import TrainConfig
from dass.runs.folder import BaseRecord, R, RunFolder
from dass.runs.record import RECIPE_SETTINGS, RunRecord, recipe_for


def check_resumable(folder: RunFolder[R], record: R) -> None:
    """Refuses a run that began with other settings or data. It reads no tensors."""
    stored, settings = folder.read_record(), record.fixed_settings()
    for name, before in stored.fixed_settings().items():
        if (now := settings.get(name)) != before:
            raise DassError(f"{folder.record}: cannot resume with {name} {now}; it was {before}")
    if changed := record.changed_data(stored):
        what = changed[0].replace("_", " ") if changed[0].isidentifier() else changed[0]
        raise DassError(f"{folder.record}: cannot resume, because the data has other {what}")
    if (planned := record.planned_epochs) and (done := folder.epochs_trained()) > planned:
        raise DassError(
            f"{folder.path}: has {done} {record.LENGTH} already, more than the {planned} asked for"
        )


def as_resumed(config: TrainConfig, record: RunRecord | None) -> TrainConfig:
    """Takes whatever `config` leaves to the model's defaults from the stored run instead."""
    if record is None or record.config.model != config.model:
        return config
    stored = record.config
    names = (name for name in RECIPE_SETTINGS if name != "epochs")
    unset = [name for name in names if getattr(config, name) is None]
    unset += ["poses"] * (config.poses is None)
    inherited = {name: getattr(stored, name) for name in unset}
    # A step may be divided into batches in another way, so a size that was given is not inherited.
    if "batch_size" in inherited and "batch_size" not in record.choices:
        inherited["batch_size"] = recipe_for(replace(stored, batch_size=None)).batch_size
    return replace(config, **inherited, options=merge_options(stored.options, config.options))


def as_requested(records: Sequence[RunRecord]) -> TrainConfig:
    """The settings of several runs, with those left open that each run chose from its own data."""
    # A command that asked for more epochs may have been stopped.
    config = max((record.config for record in records), key=lambda own: own.epochs or 0)
    chosen = set.intersection(*(set(record.choices) for record in records))
    options = {name: value for name, value in config.options.items() if name not in chosen}
    unset: dict[str, Any] = dict.fromkeys(chosen.intersection(RECIPE_SETTINGS))
    return replace(config, **unset, options=options)


def stored_inputs(record: BaseRecord | None) -> dict[str, Any]:
    """Keywords that make a data set give a resumed run its own columns and videos."""
    if record is None:
        return {}
    names = ("channels", "columns", "poses", "additions")
    return {name: own for name, own in vars(record).items() if name in names}
