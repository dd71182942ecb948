"""y = residual + dropout(x where gate > 0), with one program per tile.

With x as the gate, this applies a ReLU. Backward is the same launch on the gradient, gated by x,
and computes the mask again.
"""

import triton
import triton.language as tl
from torch import Tensor

from dass_kernels import layout
from dass_kernels.gpu.arguments import Dropout
from dass_kernels.triton.arguments import LAUNCH, arranged, block, ceil_div, count_tiles, mask
from dass_kernels.triton.dropout import drop
from dass_kernels.triton.tiles import RUN_TIME, load_tile, locate, store_tile


@triton.jit(do_not_specialize=RUN_TIME)
def _drop_and_add(
    x: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    seed: tl.tensor,
    offset: int,
    threshold: int,
    keep_scale: float,
    C: tl.constexpr,
    LAST: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    video, t, length = locate(lengths, frames)
    c = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    tile = load_tile(x, video, t, c, length, frames, C, LAST).to(tl.float32)
    if gate is not None:
        gates = load_tile(gate, video, t, c, length, frames, C, LAST).to(tl.float32)
        tile = tl.where(gates <= 0, 0.0, tile)
    tile = drop(tile, video, t, c, seed, offset, threshold, keep_scale)
    if residual is not None:
        tile += load_tile(residual, video, t, c, length, frames, C, LAST).to(tl.float32)
    store_tile(y, tile, video, t, c, frames, C, LAST)


def forward(
    x: Tensor,
    gate: Tensor | None,
    residual: Tensor | None,
    lengths: Tensor | None,
    seed: Tensor | None,
    rate: float,
) -> Tensor:
    y, (_, channels, frames) = layout.empty_like(x), x.shape
    if y.numel() > 0:
        last = layout.is_channels_last(y)
        _drop_and_add[count_tiles(y), ceil_div(channels, block(channels))](
            *(u if u is None else arranged(u, last) for u in (x, gate, residual)),
            y, lengths, frames, **mask(Dropout.of(rate, seed)),
            C=channels, LAST=last, BLOCK_N=block(channels), **LAUNCH,
        )  # fmt: skip
    return y
