"""Keeps pictures and flow fields on disk as JPEG, so that training needs little memory."""

import tempfile
import threading
import weakref
from typing import NamedTuple

import cv2
import numpy as np

from dass.video.colours import Picture
from dass.video.flow import Field

_JPEG = (cv2.IMWRITE_JPEG_QUALITY, 95)


class Stored(NamedTuple):
    offset: int
    size: int
    # For a flow field, the motion in pixels that one grey level stands for.
    unit: float = 0.0


class Store:
    """A thread-safe store of JPEG images in an unnamed temporary file."""

    def __init__(self) -> None:
        self.file, self.lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def put(self, image: Picture) -> Stored:
        content = cv2.imencode(".jpg", image, _JPEG)[1].tobytes()
        with self.lock:
            return Stored(self.file.seek(0, 2), self.file.write(content))

    def get(self, place: Stored) -> Picture:
        with self.lock:
            self.file.seek(place.offset)
            content = np.frombuffer(self.file.read(place.size), np.uint8)
        return np.asarray(cv2.imdecode(content, cv2.IMREAD_UNCHANGED), np.uint8)

    def put_field(self, field: Field) -> Stored:
        unit = float(np.abs(field).max()) / 127
        levels = np.rint(np.concatenate(field.transpose(2, 0, 1)) / (unit or 1) + 128)
        return self.put(levels.astype(np.uint8))._replace(unit=unit)

    def get_field(self, place: Stored) -> Field:
        levels = self.get(place)
        field = cv2.merge([levels[: len(levels) // 2], levels[len(levels) // 2 :]])
        return (np.asarray(field, np.float32) - np.float32(128)) * np.float32(place.unit)
