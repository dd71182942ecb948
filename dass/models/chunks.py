"""Running a long video through a network a chunk at a time, with its activations on disk.

Convolutions run on overlapping chunks. Whatever needs the whole video, such as LTAM's weights or
ASFormer's norm, takes one pass to gather its sums and another to use them.
"""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dass.errors import DassError

# A power of two, so that chunks start where ASFormer's blocks do.
CHUNK_FRAMES = 2**14


class FrameSource(NamedTuple):
    """One video's values. `read(start, stop)` gives (1, channels, stop − start)."""

    frames: int
    read: Callable[[int, int], Tensor]

    @staticmethod
    def of(x: Tensor) -> "FrameSource":
        return FrameSource(x.shape[2], lambda start, stop: x[..., start:stop])

    def map(self, function: Callable[[Tensor], Tensor]) -> "FrameSource":
        """Applies a per-frame function on each read, which is cheaper than storing its result."""
        return FrameSource(self.frames, lambda start, stop: function(self.read(start, stop)))

    def parts(self) -> Iterator[Tensor]:
        """Consecutive chunks, each as (channels, frames)."""
        return sweep(lambda part: part[0], [self])


def with_halos(
    sources: Sequence[FrameSource], halo: int = 0
) -> Iterator[tuple[int, list[Tensor], slice]]:
    """Each chunk with `halo` more frames on both sides.

    Yields the index of the first frame, each source's tensor, and the slice that drops the halo.
    """
    frames, size = sources[0].frames, max(CHUNK_FRAMES, 4 * halo)
    for start in range(0, frames, size):
        low, high = max(0, start - halo), min(frames, start + size + halo)
        own = slice(start - low, min(frames, start + size) - low)
        yield low, [source.read(low, high) for source in sources], own


def sweep(
    function: Callable[..., Tensor], sources: Sequence[FrameSource], halo: int = 0
) -> Iterator[Tensor]:
    """The result of `function`, by chunk. It must read no frame further away than `halo`."""
    return (function(*tensors)[..., own] for _, tensors, own in with_halos(sources, halo))


def reach(module: nn.Module) -> int:
    """The furthest frame that the module's convolutions can read, if they run in series."""
    return sum(
        (part.kernel_size[0] - 1) * part.dilation[0] // (1 if getattr(part, "causal", True) else 2)
        for part in module.modules()
        if isinstance(part, nn.Conv1d)
    )


def convolve(module: nn.Module, x: FrameSource) -> FrameSource:
    """Runs a module in which only convolutions mix frames."""
    return on_disk(sweep(module, [x], reach(module)))


def labels_of(logits: FrameSource, likeliest: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a function from (classes, frames) to labels, whose last axis is the frames."""
    leading = likeliest(logits.read(0, 1)[0]).shape[:-1]
    # Through a file, since small tensors among the large ones would fragment the heap.
    labels = on_disk(likeliest(part).reshape(1, -1, part.shape[1]) for part in logits.parts())
    return labels.read(0, labels.frames).reshape(*leading, -1).long()


def on_disk(parts: Iterable[Tensor]) -> FrameSource:
    """Stores consecutive chunks in a temporary file, which is deleted with the result."""
    file, frames = tempfile.TemporaryFile(), 0  # noqa: SIM115
    try:
        for part in parts:
            file.write(part[0].T.float().contiguous().cpu().numpy().data)
            frames, channels, device = frames + part.shape[2], part.shape[1], part.device
        file.flush()
    except OSError as error:
        where = tempfile.gettempdir()
        raise DassError(
            f"{where}: no room for a long video's temporary files: {error.strerror}"
        ) from error

    def read(start: int, stop: int) -> Tensor:
        rows = torch.empty(stop - start, channels, dtype=torch.float32, device="cpu")
        file.seek(4 * channels * start)
        file.readinto(rows.numpy().data)
        return rows.to(device).T[None]

    weakref.finalize(read, file.close)
    return FrameSource(frames, read)
