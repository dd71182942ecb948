from torch import Tensor

from dass_kernels import cuda
from dass_kernels.cuda.arguments import address, batch, stream, view


def partial_rows(frames: int, channels: int, radius: int, backward: bool) -> int:
    return int(cuda.native().ltam_rows(frames, channels, radius, backward))


def correlate(
    x: Tensor, grad_y: Tensor | None, partials: Tensor, lengths: Tensor | None, radius: int
) -> None:
    cuda.native().ltam_correlate(
        stream(x),
        batch(x, lengths),
        view(x),
        view(grad_y),
        radius,
        partials.shape[1],
        address(partials),
    )


def make_taps(
    x: Tensor,
    partials: Tensor,
    sums: Tensor,
    attention: Tensor,
    taps: Tensor,
    lengths: Tensor | None,
    scale: float,
    per_frame: bool,
    backward: bool,
) -> None:
    cuda.native().ltam_taps(
        stream(x),
        batch(x, lengths),
        attention.shape[1] - 1,
        partials.shape[1],
        scale,
        per_frame,
        backward,
        *map(address, (partials, sums, attention, taps)),
    )


def apply_taps(
    signal: Tensor, x: Tensor | None, y: Tensor, taps: Tensor, lengths: Tensor | None
) -> None:
    cuda.native().ltam_filter(
        stream(y),
        batch(y, lengths),
        view(signal),
        view(x),
        view(y),
        taps.shape[2] - 1,
        address(taps),
    )
