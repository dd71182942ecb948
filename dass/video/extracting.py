"""Extracts the features of video files into a data set's folder."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dass.data.options import ReadOptions
from dass.data.origins import COLOURS, OLD_COLOURS, Origin, difference, read_origin, write_origin
from dass.data.video_files import find_videos
from dass.errors import DassError
from dass.files import locked, replacing, visible_files
from dass.progress import Monitor
from dass.video.decoding import VideoSource, open_video
from dass.video.extractors import Extractor


@dataclass(frozen=True)
class Extracted:
    written: list[Path] = field(default_factory=list)
    # Files that an earlier call had already written.
    kept: list[Path] = field(default_factory=list)
    # An error message for each video that could not be read.
    failures: list[str] = field(default_factory=list)


def extract(
    videos: Path | str | Sequence[Path | str],
    out: Path | str,
    extractor: Extractor | None = None,
    *,
    fps: float | None = None,
    overwrite: bool = False,
    monitor: Monitor | None = None,
) -> Extracted:
    """Writes each video's features to `out`/features/<name>.npy, as float32 (channels, frames).

    Repeat an interrupted call to continue: finished videos are kept. A video that cannot be read is
    reported, and does not stop the others.

    Args:
        videos: One or more video files, folders of video files, or folders of numbered images.
        out: The data set's folder.
        extractor: The backbone to use. The default is `Extractor()`.
        fps: Extract this many vectors per second instead of one per frame. For a folder of images,
            or a video that states no frame rate, it is required and gives that rate.
        overwrite: Replace existing features, even if they were made with other settings.
        monitor: Receives progress and failures.

    Returns:
        The paths that were `written` and `kept`, and the messages of the `failures`.
    """
    fps, monitor, result = ReadOptions(fps=fps).fps, monitor or Monitor(), Extracted()
    found = find_videos(map(Path, [videos] if isinstance(videos, Path | str) else videos))
    extractor, folder = extractor or Extractor(), Path(out) / "features"
    with locked(folder, "extracting"):
        colours = COLOURS if overwrite else _check_folder(folder, extractor, fps)
        for name, path in found.items():
            target = folder / f"{name}.npy"
            try:
                video = open_video(path, fps, colours)
                if not overwrite and _is_done(video, target):
                    result.kept.append(target)
                    continue
                origin = _write(video, target, extractor, fps, monitor)
            except DassError as error:
                result.failures.append(str(error))
                monitor.failed(str(error))
            else:
                result.written.append(target)
                monitor.noted(f"{target}: {origin.channels} × {len(origin.picked)}")
                if origin.colours == OLD_COLOURS:
                    warnings.warn(
                        f"{path}: is HDR or untagged HD, and was read with the wrong colours of "
                        "dass 0.5.0, like the folder's other videos; to correct them, extract "
                        "every video again with --overwrite",
                        stacklevel=1,
                    )
    return result


def _check_folder(folder: Path, extractor: Extractor, fps: float | None) -> int:
    """Refuses features with other settings. Returns the colour conversion that the folder has."""
    advice, colours = "choose another --out, or pass --overwrite", set()
    for path in (path for path in visible_files(folder) if path.suffix == ".npy"):
        if (origin := read_origin(path)) is None:
            raise DassError(f"{path}: was not made by dass extract; {advice}")
        cause = difference(origin.extractor, extractor.settings)
        if origin.resampled_to != fps:
            cause = f"--fps {origin.resampled_to:g}" if origin.resampled_to else "no --fps"
        if cause:
            raise DassError(f"{path}: was made with {cause}; {advice}")
        colours.add(origin.colours or 0)
    return max(colours, default=0) or COLOURS


def _is_done(video: VideoSource, target: Path) -> bool:
    if not target.exists() or (origin := read_origin(target)) is None:
        return False
    if origin.video_digest != video.digest():
        raise DassError(
            f"{target}: was made from a video other than {video.path}; pass --overwrite"
        )
    return True


def _write(
    video: VideoSource, target: Path, extractor: Extractor, fps: float | None, monitor: Monitor
) -> Origin:
    with replacing(target) as file:
        _write_header(file, extractor.backbone.channels, 0)
        origin = extractor.write(video, file, fps, monitor)
        file.seek(0)
        _write_header(file, origin.channels, len(origin.picked))
        # Delete old features first, so a crash cannot pair them with new metadata.
        target.unlink(missing_ok=True)
        write_origin(target, origin)
    return origin


def _write_header(file: BinaryIO, channels: int, frames: int) -> None:
    """Fortran order lets frames be appended, and NumPy pads the header so their count can grow."""
    header = {"descr": np.dtype(np.float32).str, "fortran_order": True, "shape": (channels, frames)}
    np.lib.format.write_array_header_1_0(file, header)
