"""A video's values on disk, and functions applied to them a chunk at a time."""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dass.errors import DassError

# A power of two, so that chunks start where ASFormer's blocks do.
CHUNK_FRAMES = 2**14


class FrameSource(NamedTuple):
    frames: int
    # Of (start, stop), within the video. It gives (1, channels, stop − start).
    read: Callable[[int, int], Tensor]


def chunks(
    tapes: Sequence[FrameSource], halo: int = 0
) -> Iterator[tuple[int, list[Tensor], slice]]:
    """Each chunk's first frame and tensors, both with its halo, and the slice without it."""
    frames, size = tapes[0].frames, max(CHUNK_FRAMES, 4 * halo)
    for start in range(0, frames, size):
        low, high = max(0, start - halo), min(frames, start + size + halo)
        own = slice(start - low, min(frames, start + size) - low)
        yield low, [tape.read(low, high) for tape in tapes], own


def sweep(
    function: Callable[..., Tensor], tapes: Sequence[FrameSource], halo: int = 0
) -> Iterator[Tensor]:
    """What `function` gives on the whole tapes, if it reads no frame further away than `halo`."""
    return (function(*tensors)[..., own] for _, tensors, own in chunks(tapes, halo))


def in_memory(x: Tensor) -> FrameSource:
    return FrameSource(x.shape[2], lambda start, stop: x[..., start:stop])


def record(parts: Iterable[Tensor]) -> FrameSource:
    """In an unnamed temporary file, which goes when the tape does."""
    file, frames = tempfile.TemporaryFile(), 0  # noqa: SIM115
    try:
        for part in parts:
            file.write(part[0].T.float().contiguous().cpu().numpy().data)
            frames, channels, device = frames + part.shape[2], part.shape[1], part.device
        file.flush()
    except OSError as error:
        where = tempfile.gettempdir()
        raise DassError(f"{where}: no room for a long video's scratch: {error.strerror}") from error

    def read(start: int, stop: int) -> Tensor:
        rows = torch.empty(stop - start, channels, dtype=torch.float32, device="cpu")
        file.seek(4 * channels * start)
        file.readinto(rows.numpy().data)
        return rows.to(device).T[None]

    weakref.finalize(read, file.close)
    return FrameSource(frames, read)
