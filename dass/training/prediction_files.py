"""Feature files in, prediction files out."""

from pathlib import Path
from typing import Any

from dass.data import features
from dass.data.folder import Files
from dass.errors import DassError
from dass.files import refuse_existing
from dass.report import predictions
from dass.report.timeline import MOST_VIDEOS, check_picture, write_timeline
from dass.training.predictor import Predictor


def predict_files(
    predictor: Predictor,
    source: Path,
    out: Path,
    *,
    file_format: str | None = None,
    timeline: Path | None = None,
    fps: float | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[Path]:
    """One file to `out`, whose ending gives the format, or a folder to the folder `out`."""
    is_folder, ending = source.is_dir(), out.suffix.lower().removeprefix(".")
    if is_folder and ending in predictions.FORMATS and not out.is_dir():
        raise DassError(f"{out}: a folder of inputs needs a folder here, and --format {ending}")
    file_format = file_format or ("txt" if is_folder else ending)
    fps = predictor.record.config.fps if fps is None else fps
    predictions.check_format(out, file_format, predictor.classes, fps)
    targets = _targets(source, out, file_format) if is_folder else {source: out}
    for path, target in targets.items():
        if target.exists() and path.exists() and target.samefile(path):
            raise DassError(f"{target}: is the input itself; choose another --out")
        refuse_existing(target, overwrite)
    check_picture(timeline, overwrite)

    # All before any is written, so that one bad file leaves no half-filled folder.
    found = {path: predictor.segments(path, fps=fps, **options) for path in targets}
    for path, target in targets.items():
        predictions.write_segments(target, file_format, found[path], features.video_name(path), fps)
    if timeline:
        shown = list(found.items())[:MOST_VIDEOS]
        title = f"The first {len(shown)} of {len(found)} videos" if len(shown) < len(found) else ""
        labels = {features.video_name(path): predictions.by_frame(own) for path, own in shown}
        write_timeline(timeline, labels, title=title)
    return list(targets.values())


def _targets(source: Path, out: Path, file_format: str) -> dict[Path, Path]:
    ending = "" if file_format == "mstcn" else f".{file_format}"
    inputs = Files(source, features.SUFFIXES, features.video_name).paths
    for first, *others in inputs.values():
        if others:
            raise DassError(f"{first}: {others[0].name} is for the same video; keep one of them")
    if not inputs:
        raise DassError(f"{source}: holds no file that ends in {', '.join(features.SUFFIXES)}")
    return {path: out / f"{name}{ending}" for name, (path,) in inputs.items()}
