"""Finds video files and folders of images, and reads images. It needs no video decoder."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dass.errors import DassError

MAX_PIXELS = 8192 * 8192
COMMON_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv")
SUFFIXES = (
    *COMMON_SUFFIXES,
    *(".m4v", ".3gp", ".webm", ".wmv", ".asf", ".flv", ".ogv", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".mxf", ".dv", ".gif", ".y4m", ".h264", ".h265"),
)
_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
_PLAYLISTS = (".m3u", ".m3u8", ".mpd", ".ffconcat", ".sdp", ".pls")


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _with_suffix(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [p for p in _entries(folder) if p.suffix.lower() in suffixes and not p.is_dir()]


def images_in(folder: Path) -> list[Path]:
    """Lists the folder's images in numeric order, so 2.jpg comes before 10.jpg."""

    def natural(path: Path) -> list[str | int]:
        parts = re.split(r"(\d+)", path.stem.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    return sorted(_with_suffix(folder, _IMAGES), key=natural)


def _is_image_folder(path: Path) -> bool:
    if not path.is_dir() or _with_suffix(path, SUFFIXES):
        return False
    images = images_in(path)
    return len(images) > 1 and all(re.search(r"\d", image.stem) for image in images)


def videos_in(folder: Path) -> list[Path]:
    """Lists the folder's video files or, if it has none, its folders of numbered images."""
    return _with_suffix(folder, SUFFIXES) or list(filter(_is_image_folder, _entries(folder)))


def is_one_video(path: Path) -> bool:
    return not path.is_dir() or _is_image_folder(path)


def names_videos(path: Path, feature_suffixes: tuple[str, ...]) -> bool:
    """Whether the path holds videos and not features. A folder with both counts as features."""
    if not path.is_dir():
        return path.suffix.lower() in (*SUFFIXES, *_PLAYLISTS) or _is_url(path)
    return not _with_suffix(path, feature_suffixes) and (
        bool(videos_in(path)) or _is_image_folder(path)
    )


def _is_url(path: Path) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]+:[/\\]", str(path))) and not path.exists()


def check_local(path: Path) -> None:
    if _is_url(path):
        raise DassError(f"{path}: is a URL, and only local files are read; download it first")
    if path.suffix.lower() in _PLAYLISTS:
        raise DassError(f"{path}: is a playlist, and only local video files are read")
    if not (path.is_file() or path.is_dir()):
        raise DassError(f"{path}: no such file")


def find_videos(sources: Iterable[Path]) -> dict[str, Path]:
    """Returns the videos by name. Each source is a video, or a folder of videos."""
    found: dict[str, tuple[str, Path]] = {}
    for source in sources:
        check_local(source)
        paths = [source] if is_one_video(source) else videos_in(source)
        if not paths:
            raise DassError(f"{source}: holds no video file and no folder of numbered images")
        for path in paths:
            name = path.resolve().name if path.is_dir() else path.stem
            _, first = found.setdefault(name.casefold(), (name, path))
            if first != path:
                raise DassError(f"{path}: has the same name as {first}; rename one of them")
    return dict(found.values())


def read_picture(path: Path, mode: str = "RGB") -> NDArray[np.uint8]:
    """Returns the image upright, as a viewer shows it."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DassError(f"{path}: is past the limit of 8192 × 8192 pixels")
            if image.mode.startswith(("I", "F")):
                raise DassError(f"{path}: has more than 8 bits per channel; convert it to 8 bits")
            return np.array(ImageOps.exif_transpose(image).convert(mode))
    except (OSError, Image.DecompressionBombError) as error:
        raise DassError(f"{path}: not an image that can be read") from error
