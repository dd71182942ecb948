"""Size limits, far above any real recording. Each is checked before the data is read."""

import math

from dass.errors import DassError

# Below 2²⁴, so that a frame's number is exact in float32.
MAX_FRAMES = 16_000_000
MAX_CHANNELS = 65_536
MAX_CLASSES = 10_000
# Frames × classes of one video, if each class has a track.
MAX_TRACK_CELLS = 2**29
# For feature files other than .npy, which are read into memory whole.
MAX_UNMAPPED_BYTES = 8 * 2**30


def check_unmapped_size(shape: tuple[int, ...], item_bytes: int, source: object) -> None:
    if math.prod(shape) * item_bytes > MAX_UNMAPPED_BYTES:
        raise DassError(
            f"{source}: holds more than the limit of {MAX_UNMAPPED_BYTES >> 30} GB; save it as "
            ".npy, which is read from disk as needed"
        )
    if len(shape) == 2:
        check_extent(shape, source)


def check_extent(shape: tuple[int, ...], source: object) -> None:
    if max(shape) > MAX_FRAMES or min(shape) > MAX_CHANNELS:
        raise DassError(
            f"{source}: has shape {shape}, past the limit of {MAX_FRAMES:,} frames and "
            f"{MAX_CHANNELS:,} channels"
        )


def check_tracks(frames: int, classes: int, source: object) -> None:
    if frames * classes > MAX_TRACK_CELLS:
        raise DassError(
            f"{source}: {frames:,} frames of {classes:,} overlapping classes pass the limit of "
            f"{MAX_TRACK_CELLS:,} values; cut the recording up"
        )
