"""Feature arrays, which stay on disk as (channels, frames) or (frames, channels)."""

import hashlib
import re
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from dass.data.options import CHANNELS_FIRST, FRAMES_FIRST
from dass.data.origins import Origin
from dass.data.readers import tables
from dass.data.readers.arrays import Opener
from dass.data.readers.registry import FEATURE_READERS
from dass.data.splits import bare_name
from dass.errors import DassError

# A .txt file counts as features only in a folder that has none of these.
SUFFIXES = tuple(suffix for suffix in FEATURE_READERS if suffix != ".txt")
ASK_FOR_LAYOUT = f"pass --layout {CHANNELS_FIRST} or --layout {FRAMES_FIRST}"
_VALUES_AT_ONCE, _ROWS_AT_ONCE = 2**22, 16


def video_name(path: Path) -> str:
    """Returns the file's stem, without what DeepLabCut or SLEAP add to the video's name."""
    if sleap := re.fullmatch(r"(?:.*?\.\d{3}_)?(.+?)(\.predictions)?(\.slp)?\.analysis", path.stem):
        return bare_name(sleap[1])
    return re.sub(r"(?<=.)((DLC|DeepCut)_.*shuffle\d|_superanimal_|_DLC_3D).*", "", path.stem)


class Scratch:
    """An unnamed temporary file that holds arrays whose own files cannot be memory-mapped."""

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def store(self, array: NDArray[Any], source: str) -> Opener:
        shape, offset = array.shape, self._file.seek(0, 2)
        try:
            self._file.write(np.ascontiguousarray(_as_float32(array)).data)
            self._file.flush()
        except OSError as error:
            where = tempfile.gettempdir()
            raise DassError(
                f"{source}: cannot be unpacked into {where}: {error.strerror}"
            ) from error
        return lambda: np.asarray(np.memmap(self._file, np.float32, "c", offset, shape))


@dataclass(frozen=True)
class Features:
    """A video's features, as (channels, frames) in float32."""

    source: str
    opener: Opener
    layout: str
    channels: int
    frames: int
    step: int = 1
    order: list[int] | None = None
    origin: Origin | None = None
    # From a table's clock: the start of each frame and the end of the last, in seconds.
    times: NDArray[np.float64] | None = None
    rate: float | None = None  # that clock's frames a second
    # Identifies the recording by its values. It is set for the videos of a data set.
    digest: str = ""
    first: int = 0  # the stored frame at which it starts

    def read(
        self, start: int = 0, stop: int | None = None, *, frugal: bool = True
    ) -> NDArray[np.float32]:
        """Returns (channels, stop - start). Writing to the result does not change the file.

        A float32 file is not copied. With `frugal`, reading a part is slower, but keeps the rest
        of the file out of memory.
        """
        stop = self.frames if stop is None else min(stop, self.frames)
        frames = slice(self.first + start * self.step, self.first + stop * self.step, self.step)
        stored = self._stored()
        part = stored[:, frames]
        if frugal and stop - start < self.frames and stored.strides[0] > stored.strides[1]:
            # Touching a row may page in megabytes of it, so map only a few rows at a time.
            part = np.empty(part.shape, stored.dtype)
            for first in range(0, self.channels, _ROWS_AT_ONCE):
                rows = slice(first, first + _ROWS_AT_ONCE)
                part[rows] = self._stored()[rows, frames]
        return _as_float32(part if self.order is None else part[self.order])

    def _stored(self) -> NDArray[Any]:
        return self.opener() if self.layout == CHANNELS_FIRST else self.opener().T

    def every(self, step: int) -> "Features":
        return replace(self, step=self.step * step, frames=-(-self.frames // step))

    def between(self, start: int, stop: int) -> "Features":
        times = None if self.times is None else self.times[start : stop + 1]
        return replace(self, first=self.first + start * self.step, frames=stop - start, times=times)

    def reordered(self, order: list[int] | None) -> "Features":
        if order is None:
            return self
        return replace(self, order=[self.order[n] for n in order] if self.order else order)

    def check_finite(self) -> None:
        for start, part in self._parts():
            self._check_part(start, part)

    def content_digest(self, finite_frames: int) -> str:
        """A digest of every value as float32, whatever the file's format and layout.

        The same pass over the file checks that the first `finite_frames` frames are finite.
        """
        digest = hashlib.sha256(f"{self.channels} {self.frames}".encode())
        for start, part in self._parts():
            self._check_part(start, part[:, : max(0, finite_frames - start)])
            # Adding zero turns -0 into 0.
            digest.update(np.add(part, np.float32(0), order="C").data)
        return digest.hexdigest()[:16]

    def _parts(self) -> Iterator[tuple[int, NDArray[np.float32]]]:
        # Stored digests depend on this size.
        size = max(2**14, _VALUES_AT_ONCE // self.channels)
        return ((start, self.read(start, start + size)) for start in range(0, self.frames, size))

    def _check_part(self, start: int, part: NDArray[np.float32]) -> None:
        finite = np.isfinite(part)
        if not finite.all():
            frame = int(finite.all(axis=0).argmin())
            channel = int(finite[:, frame].argmin())
            where = f"at frame {start + frame}, channel {channel}"
            if np.isnan(part[channel, frame]):
                raise DassError(f"{self.source}: holds NaN {where}; --fill-gaps interpolates it")
            raise DassError(f"{self.source}: holds a value that is infinite in float32 {where}")

    def without_gaps(self, scratch: Scratch) -> "Features":
        """Fills each NaN by linear interpolation between the nearest values of its channel."""
        values = self.read()
        gappy = np.flatnonzero(np.isnan(values.sum(1)))
        if len(gappy) == 0:
            return self
        values = values.copy()
        for channel in gappy:
            known = np.flatnonzero(~np.isnan(values[channel]))
            if len(known) == 0:
                raise DassError(f"{self.source}: channel {channel} is NaN in every frame")
            values[channel] = np.interp(np.arange(self.frames), known, values[channel, known])
        opener = scratch.store(values, self.source)
        return replace(self, opener=opener, layout=CHANNELS_FIRST, step=1, first=0, order=None)


def column_order(
    columns: Sequence[str] | None, wanted: Sequence[str] | None, source: str
) -> list[int] | None:
    """Returns the index of each wanted column in `columns`, or None if none has to move."""
    if not columns or not wanted:
        return None
    own, others = ([tables.words(name) for name in names] for names in (columns, wanted))
    if own == others:
        return None
    if sorted(own) != sorted(others) or len(set(own)) < len(own):
        odd = next((name for name in wanted if tables.words(name) not in own), wanted[0])
        raise DassError(f"{source}: needs the column {odd!r} exactly once, like the other tables")
    return [own.index(name) for name in others]


def _as_float32(array: NDArray[Any]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return array.astype(np.float32, copy=False)
