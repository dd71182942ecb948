"""Feature arrays, which come as (channels, frames) or (frames, channels)."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dass.errors import DassError

CHANNELS_FIRST, FRAMES_FIRST = LAYOUTS = ("channels-first", "frames-first")
ASK_FOR_LAYOUT = f"pass --layout {CHANNELS_FIRST} or --layout {FRAMES_FIRST}"


def open_features(path: Path) -> NDArray[Any]:
    """The array as stored, mapped and not read. Writing to it would not change the file."""
    try:
        array = np.lib.format.open_memmap(path, mode="c")
    except OSError as error:
        raise DassError(f"{path}: {error.strerror}") from error
    except (ValueError, EOFError) as error:
        raise DassError(f"{path}: not a complete .npy file of numbers") from error
    check_shape(array, str(path))
    return np.asarray(array)


def check_shape(array: NDArray[Any], source: str) -> None:
    if array.dtype.kind not in "fiub":
        raise DassError(f"{source}: holds {array.dtype}, not real numbers")
    if array.ndim != 2 or array.size == 0:
        raise DassError(f"{source}: has shape {array.shape}; expected (channels, frames)")


def possible_layouts(layout: str | None) -> tuple[str, ...]:
    if layout is not None and layout not in LAYOUTS:
        raise DassError(f"unknown layout {layout!r}; choose from {', '.join(LAYOUTS)}")
    return LAYOUTS if layout is None else (layout,)


def channels_and_frames(shape: tuple[int, ...], layout: str) -> tuple[int, int]:
    return (shape[0], shape[1]) if layout == CHANNELS_FIRST else (shape[1], shape[0])


def layout_for_width(array: NDArray[Any], channels: int, layout: str | None, source: str) -> str:
    """Orients features that have no labels to go by, for a model of a known width."""
    fitting = [
        option
        for option in possible_layouts(layout)
        if channels_and_frames(array.shape, option)[0] == channels
    ]
    if not fitting:
        raise DassError(
            f"{source}: has shape {array.shape}, but the model takes {channels} channels"
        )
    if len(fitting) > 1 and channels > 1:
        raise DassError(f"{source}: either axis of {array.shape} could be time; {ASK_FOR_LAYOUT}")
    return fitting[0]


def as_float32(array: NDArray[Any], layout: str) -> NDArray[np.float32]:
    """(channels, frames), without a copy where the file is float32 already."""
    with np.errstate(over="ignore"):
        features = array.astype(np.float32, copy=False)
    return features if layout == CHANNELS_FIRST else features.T


def check_finite(features: NDArray[np.float32], source: str) -> None:
    finite = np.isfinite(features)
    if not finite.all():
        frame = int(finite.all(axis=0).argmin())
        channel = int(finite[:, frame].argmin())
        cause = (
            "NaN" if np.isnan(features[channel, frame]) else "a value that is infinite in float32"
        )
        raise DassError(f"{source}: holds {cause} at frame {frame}, channel {channel}")
