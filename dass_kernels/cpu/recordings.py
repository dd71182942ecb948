"""Work on whole recordings that stays on the host, whatever device runs the network."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dass_kernels.cpu import native
from dass_kernels.cpu.arguments import address, view


def is_available(requested_backend: str | None) -> bool:
    return native is not None and requested_backend != "reference"


def segment_path(cuts: Tensor, evidence: Tensor, tables: Sequence[Tensor], window: int) -> Tensor:
    (pieces, classes), cuts = evidence.shape, cuts.long().contiguous()
    evidence, tables = evidence.float().contiguous(), [t.double().contiguous() for t in tables]
    labels = torch.empty(pieces, dtype=torch.long, device="cpu")
    pointers = address(cuts), address(evidence), [*map(address, tables)], address(labels)
    native.segment_path(pieces, classes, window, *pointers)
    return labels


def gather_frames(x: Tensor, frames: Tensor, scaling: Sequence[Tensor], out: Tensor) -> None:
    """out = (x[:, frames] − mean) / deviation, in float32. `scaling` has those two, or nothing.

    `frames` is contiguous and in range. Either `out`'s frames are contiguous, or both tensors'
    channels are.
    """
    mean, deviation = [own.contiguous() for own in scaling] or (None, None)
    pointers = address(frames), address(mean), address(deviation), view(x[None]), view(out[None])
    native.gather_frames(*out.shape, torch.get_num_threads(), *pointers)
