"""The norms of a layer's tail, for dropout_add.py. `NORM` is a place in `NORMS`, or −1.

    n = (x − centre) · factor

Batch and instance norm sum over frames: one launch writes each tile's sums, and a small launch adds
them up in order. Layer and max norm go over channels, so one program takes whole frames and
measures them again in each pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dass_kernels.triton.arguments import LAUNCH, block, ceil_div, count_tiles
from dass_kernels.triton.tiles import (
    BLOCK_T,
    RUN_TIME,
    inside,
    load_tile,
    locate,
    loop_bound,
    store_tile,
    video_length,
)

TAIL_RUN_TIME = (*RUN_TIME, "weight", "moments", "videos")
_SUMMED_CHANNELS = tl.constexpr(16)


@triton.jit
def measure_frames(
    x: tl.tensor,
    place: tl.tuple,
    eps: tl.tensor,
    C: tl.constexpr,
    LAST: tl.constexpr,
    NORM: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each frame's mean or maximum, and its factor. `place` is (video, t, length, frames)."""
    video, t, length, frames = place
    centre, factor = tl.zeros((BLOCK_T,), tl.float32), tl.zeros((BLOCK_T,), tl.float32)
    if NORM == 2:
        for start in range(0, C, BLOCK_N):
            c = start + tl.arange(0, BLOCK_N)
            centre += tl.sum(load_tile(x, video, t, c, length, frames, C, LAST).to(tl.float32), 1)
        centre /= C
        for start in range(0, C, BLOCK_N):
            c = start + tl.arange(0, BLOCK_N)
            tile = load_tile(x, video, t, c, length, frames, C, LAST).to(tl.float32)
            gaps = tl.where((c < C)[None, :], tile - centre[:, None], 0.0)
            factor += tl.sum(gaps * gaps, 1)
        factor = 1 / tl.sqrt(factor / C + eps)
    elif NORM == 3:
        centre -= float("inf")
        for start in range(0, C, BLOCK_N):
            c = start + tl.arange(0, BLOCK_N)
            tile = load_tile(x, video, t, c, length, frames, C, LAST).to(tl.float32)
            numbers = tl.where((c < C)[None, :] & (tile == tile), tile, -float("inf"))
            centre = tl.maximum(centre, tl.max(numbers, 1))
            # A maximum skips NaN, so a sum carries it.
            factor += tl.sum(tl.where(tile == tile, 0.0, tile), 1)
        factor += 1 / (centre + eps)
    return centre, factor


@triton.jit
def load_channels(values: tl.tensor, c: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(values + c, c < C, other=1.0).to(tl.float32)[None, :]


@triton.jit
def load_plane(
    planes: tl.tensor,
    index: tl.constexpr,
    place: tl.tuple,
    c: tl.tensor,
    C: tl.constexpr,
    POOLED: tl.constexpr,
) -> tl.tensor:
    """This video's row of a (planes, groups, channels) tensor."""
    if POOLED:
        planes += index * C
    else:
        videos = tl.num_programs(0) // tl.cdiv(place[3], BLOCK_T)
        planes += (index * videos.to(tl.int64) + place[0]) * C
    return load_channels(planes, c, C)


@triton.jit
def normalised(
    x: tl.tensor,
    place: tl.tuple,
    c: tl.tensor,
    norm: tl.tuple,
    C: tl.constexpr,
    LAST: tl.constexpr,
    NORM: tl.constexpr,
    POOLED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of n, and its factors. `norm` is (moments, eps, and what `measure_frames` gave)."""
    video, t, length, frames = place
    n, factor = load_tile(x, video, t, c, length, frames, C, LAST).to(tl.float32), norm[3][:, None]
    if NORM == 0 or NORM == 1:
        factor = 1 / tl.sqrt(load_plane(norm[0], 1, place, c, C, POOLED) + norm[1])
        n -= load_plane(norm[0], 0, place, c, C, POOLED)
    elif NORM == 2:
        n -= norm[2][:, None]
    if NORM >= 0:
        n = tl.where(inside(t, c, length, C), n * factor, 0.0)
    return n, factor


@triton.jit
def store_sums(
    tile_sums: tl.tensor, first: tl.tensor, second: tl.tensor, c: tl.tensor, C: tl.constexpr
) -> None:
    """Stores the sums over frames of this program's two tiles."""
    tile_sums += tl.program_id(0).to(tl.int64) * 2 * C + c
    tl.store(tile_sums, tl.sum(first, 0), c < C)
    tl.store(tile_sums + C, tl.sum(second, 0), c < C)


@triton.jit(do_not_specialize=TAIL_RUN_TIME)
def _tile_moments(
    x: tl.tensor,
    tile_sums: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    C: tl.constexpr,
    LAST: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each tile's sum, and its sum of squared deviations from its own mean."""
    video, t, length = locate(lengths, frames)
    c = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    tile = load_tile(x, video, t, c, length, frames, C, LAST).to(tl.float32)
    mean = tl.sum(tile, 0) / tl.maximum(tl.sum((t < length).to(tl.float32)), 1.0)
    gaps = tl.where(inside(t, c, length, C), tile - mean[None, :], 0.0)
    store_sums(tile_sums, tile, gaps * gaps, c, C)


@triton.jit
def _load_sums(
    tile_sums: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    c: tl.tensor,
    lengths: tl.tensor,
    frames: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The two sums of the tiles from `start` on, a row each, and their numbers of frames."""
    index, tiles = start + tl.arange(0, BLOCK_T), tl.cdiv(frames, BLOCK_T)
    left = (
        video_length(lengths, tl.minimum(index, end - 1) // tiles, frames) - index % tiles * BLOCK_T
    )
    counts = tl.where(index < end, tl.minimum(tl.maximum(left, 0), BLOCK_T), 0).to(tl.float32)
    pointers, real = tile_sums + index.to(tl.int64)[:, None] * 2 * C + c, inside(index, c, end, C)
    return (
        tl.load(pointers, real, other=0.0),
        tl.load(pointers + C, real, other=0.0),
        counts[:, None],
    )


@triton.jit(do_not_specialize=TAIL_RUN_TIME)
def _add_tiles(
    tile_sums: tl.tensor,
    planes: tl.tensor,
    lengths: tl.tensor,
    videos: int,
    frames: int,
    C: tl.constexpr,
    MOMENTS: tl.constexpr,
) -> None:
    """Writes each group's moments, or else its two sums and then their means. It has `videos`."""
    group, c = (
        tl.program_id(0),
        tl.program_id(1) * _SUMMED_CHANNELS + tl.arange(0, _SUMMED_CHANNELS),
    )
    tiles = videos * tl.cdiv(frames, BLOCK_T)
    begin, end = group * tiles, (group + 1) * tiles
    firsts = tl.zeros((BLOCK_T, _SUMMED_CHANNELS), tl.float32)
    seconds, counted = tl.zeros_like(firsts), tl.zeros((BLOCK_T, 1), tl.float32)
    for start in range(0, loop_bound(tiles), BLOCK_T):
        first, second, counts = _load_sums(tile_sums, begin + start, end, c, lengths, frames, C)
        firsts, seconds, counted = firsts + first, seconds + second, counted + counts
    count, total = tl.maximum(tl.sum(counted), 1.0), tl.sum(firsts, 0)
    planes += group.to(tl.int64) * C + c
    plane = tl.num_programs(0).to(tl.int64) * C
    if MOMENTS:
        for start in range(0, loop_bound(tiles), BLOCK_T):
            first, _, counts = _load_sums(tile_sums, begin + start, end, c, lengths, frames, C)
            gaps = first / tl.maximum(counts, 1.0) - (total / count)[None, :]
            seconds += tl.where(counts > 0, counts * gaps * gaps, 0.0)
        squares = tl.sum(seconds, 0)
        tl.store(planes, total / count, c < C)
        tl.store(planes + plane, squares / count, c < C)
        tl.store(planes + 2 * plane, squares / tl.maximum(count - 1, 1.0), c < C)
    else:
        other = tl.sum(seconds, 0)
        tl.store(planes, total, c < C)
        tl.store(planes + plane, other, c < C)
        tl.store(planes + 2 * plane, total / count, c < C)
        tl.store(planes + 3 * plane, other / count, c < C)


@triton.jit(do_not_specialize=TAIL_RUN_TIME)
def norm_grad(
    x: tl.tensor,
    grad_v: tl.tensor,
    grad_x: tl.tensor,
    weight: tl.tensor,
    moments: tl.tensor,
    sums: tl.tensor,
    lengths: tl.tensor,
    frames: int,
    eps: float,
    C: tl.constexpr,
    LAST: tl.constexpr,
    NORM: tl.constexpr,
    POOLED: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The gradient of x, from that of v = n · weight + bias. A program takes `SPAN` channels."""
    video, t, length = locate(lengths, frames)
    place = (video, t, length, frames)
    centre, row_factor = measure_frames(x, place, eps, C, LAST, NORM, BLOCK_N)
    norm = (moments, eps, centre, row_factor)
    totals, products = tl.zeros((BLOCK_T,), tl.float32), tl.zeros((BLOCK_T,), tl.float32)
    winner = tl.full((BLOCK_T,), C, tl.int32)
    if NORM >= 2:
        for start in range(0, C, BLOCK_N):
            c = start + tl.arange(0, BLOCK_N)
            n, _ = normalised(x, place, c, norm, C, LAST, NORM, POOLED)
            grad = load_tile(grad_v, video, t, c, length, frames, C, LAST)
            if weight is not None:
                grad *= load_channels(weight, c, C)
            totals, products = totals + tl.sum(grad, 1), products + tl.sum(grad * n, 1)
            if NORM == 3:
                # As in torch, the first of equal channels gets the gradient of the maximum.
                tile = load_tile(x, video, t, c, length, frames, C, LAST).to(tl.float32)
                winner = tl.minimum(winner, tl.min(tl.where(tile == centre[:, None], c, C), 1))
    for start in range(0, SPAN, BLOCK_N):
        c = tl.program_id(1) * SPAN + start + tl.arange(0, BLOCK_N)
        n, factor = normalised(x, place, c, norm, C, LAST, NORM, POOLED)
        grad = load_tile(grad_v, video, t, c, length, frames, C, LAST)
        if NORM < 2:
            grad -= n * load_plane(sums, 2, place, c, C, POOLED)
            grad -= load_plane(sums, 3, place, c, C, POOLED)
        if weight is not None:
            grad *= load_channels(weight, c, C)
        if NORM == 2:
            grad -= (totals[:, None] + n * products[:, None]) / C
        if NORM == 3:
            grad -= tl.where(c[None, :] == winner[:, None], products[:, None], 0.0)
        grad = tl.where(inside(t, c, length, C), grad * factor, 0.0)
        store_tile(grad_x, grad, video, t, c, frames, C, LAST)


def new_tile_sums(x: Tensor) -> Tensor:
    return x.new_empty((count_tiles(x), 2, x.shape[1]), dtype=torch.float32)


def add_tiles(
    tile_sums: Tensor, planes: Tensor, x: Tensor, lengths: Tensor | None, moments: bool = False
) -> None:
    _, groups, channels = planes.shape
    _add_tiles[groups, ceil_div(channels, _SUMMED_CHANNELS.value)](
        tile_sums, planes, lengths, x.shape[0] // groups, x.shape[2], C=channels, MOMENTS=moments,
        **LAUNCH,
    )  # fmt: skip


def measure(x: Tensor, last: bool, lengths: Tensor | None, moments: Tensor) -> None:
    """Writes the moments of a dense batch that is not empty."""
    tile_sums, (_, channels, frames) = new_tile_sums(x), x.shape
    _tile_moments[count_tiles(x), ceil_div(channels, block(channels))](
        x, tile_sums, lengths, frames, C=channels, LAST=last, BLOCK_N=block(channels), **LAUNCH
    )
    add_tiles(tile_sums, moments, x, lengths, moments=True)
