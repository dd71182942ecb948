"""Feature files in, prediction files out."""

from pathlib import Path

from dass.errors import DassError
from dass.files import refuse_existing, visible_files
from dass.report.predictions import (
    check_format,
    check_single_words,
    write_prediction,
    write_recognition,
)
from dass.training.predictor import Predictor


def predict_files(
    predictor: Predictor,
    source: Path,
    out: Path,
    *,
    file_format: str | None = None,
    layout: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """One .npy file to `out`, or a folder of them to .txt files in the folder `out`.

    With the `file_format` "mstcn" they are that code's result files, without an extension.
    """
    if file_format not in (None, "mstcn"):
        raise DassError(f"unknown format {file_format!r}; give mstcn, or let the name's end decide")
    if file_format:
        check_single_words(predictor.classes, out)
    if source.is_dir():
        inputs = [path for path in visible_files(source) if path.suffix.lower() == ".npy"]
        if not inputs:
            raise DassError(f"{source}: holds no .npy files")
        targets = {
            path: out / (path.stem if file_format else f"{path.stem}.txt") for path in inputs
        }
    else:
        targets = {source: out}
    for target in targets.values():
        if not file_format:
            check_format(target)
        refuse_existing(target, overwrite)
    # All before any is written, so that one bad file leaves no half-filled folder.
    labels = {path: predictor.predict(path, layout=layout) for path in targets}
    for path, target in targets.items():
        if file_format:
            write_recognition(target, labels[path])
        else:
            write_prediction(target, labels[path], predictor.record.config.fps)
    return list(targets.values())
