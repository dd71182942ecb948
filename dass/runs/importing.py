"""Makes a run folder from a checkpoint that other code wrote."""

import dataclasses
from pathlib import Path
from typing import Any

from dass.data.classes import read_mapping
from dass.devices import exclusive_generators
from dass.errors import DassError
from dass.files import locked
from dass.models.importing import import_model, importable_models, read_state_dict, recognise
from dass.runs.config import TrainConfig
from dass.runs.folder import Checkpoint
from dass.runs.record import RunRecord, SegmentationFolder, resolve_config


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
    """Makes a run folder from a checkpoint of a model's original code.

    Args:
        checkpoint: A state dict that `torch.save` wrote.
        mapping: The mapping.txt that it was trained with.
        out: The run folder to write. Bad input changes nothing on disk.
        model: The model's name. By default it is recognised from the keys.
        options: What the weights do not show, as for `import_state_dict`. Each one that is left
            to its default causes a warning.
        post_processor: For BCN, the checkpoint of its resized barrier network.
        fps: Feature frames per second, for times in predictions.
        subsample: N, if the model was trained on every Nth frame.
        overwrite: Whether to replace a run that is in `out`.

    Returns:
        What the run's run.json holds.
    """
    checkpoint, folder, options = Path(checkpoint), SegmentationFolder(out), dict(options or {})
    folder.check_request(resume=False, overwrite=overwrite)
    classes, state = read_mapping(Path(mapping)).names, read_state_dict(checkpoint)
    model = model or recognise(state)
    if model is None:
        raise DassError(
            f"{checkpoint}: holds the weights of none of {importable_models()}; its first key is "
            f"{next(iter(state))!r}"
        )
    if post_processor is not None:
        options["post_processor"] = read_state_dict(Path(post_processor))
    try:
        with exclusive_generators():
            imported = import_model(state, model, len(classes), **options)
    except DassError as error:
        raise DassError(f"{checkpoint}: {error}") from error
    if imported.classes != len(classes):
        raise DassError(
            f"{mapping}: has {len(classes)} classes, but {checkpoint} has {imported.classes}"
        )

    config = TrainConfig("", model=model, options=imported.options, fps=fps, subsample=subsample)
    config = dataclasses.replace(
        resolve_config(config), standardize=False, average=False, adapt=False
    )
    record = RunRecord(config, classes, imported.channels, {}, checkpoint.name)
    with locked(folder.path):
        folder.check_request(resume=False, overwrite=overwrite)
        folder.start(record, keep_checkpoint=False)
        folder.write_checkpoint(Checkpoint([], imported.model.state_dict(), {}))
    imported.warn()
    return record
