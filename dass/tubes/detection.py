"""Detects the boxes of each frame in a stream of frames, with bounded memory."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dass.tubes.boxes import Detections, suppress_boxes
from dass.tubes.config import Config
from dass.tubes.network import GridOutput, Yowo, decode_boxes
from dass.video.colours import Picture
from dass.video.pipeline import batched, prefetch, resized, windows

MIN_SCORE = 0.005
_NMS_IOU, _MAX_BOXES = 0.4, 50
_BATCH = {"cpu": 8, "cuda": 32}


class _Frame(NamedTuple):
    square: Picture
    shape: tuple[int, ...]


class _BankedClip(NamedTuple):
    frames: list[_Frame]
    motion: Tensor


def detect(
    network: Yowo, config: Config, pictures: Iterable[Picture], bank: bool
) -> Iterator[Detections]:
    """Yields each picture's boxes, in its own pixels. `network` must be in evaluation mode."""
    frames = (_Frame(resized(p, config.size, config.size), p.shape) for p in pictures)
    with closing(prefetch(batched(frames, _BATCH[network.anchors.device.type]))) as batches:
        frames = (frame for batch in batches for frame in batch)
        for own, motion in (_from_bank if bank else _from_clips)(network, config, frames):
            with torch.inference_mode():
                raw = network.detect(motion, _on_device(network, [frame.square for frame in own]))
                found = select_boxes(raw, network.anchors, own[0].shape)
            yield from found


def _from_clips(
    network: Yowo, config: Config, frames: Iterable[_Frame]
) -> Iterator[tuple[list[_Frame], Tensor]]:
    clips = windows(frames, config.length - 1, 0, lambda first: first)
    for batch in batched(clips, _BATCH[network.anchors.device.type]):
        yield [clip[-1] for clip in batch], _motion(network, batch)


def _from_bank(
    network: Yowo, config: Config, frames: Iterable[_Frame]
) -> Iterator[tuple[list[_Frame], Tensor]]:
    """Averages the 3D features of the disjoint clips nearest to each frame. Each clip runs once."""
    length, count = config.bank_length, config.bank_clips
    clips = (
        _BankedClip(own, _motion(network, [own + own[-1:] * (length - len(own))])[0])
        for own in batched(frames, length)
    )
    for window in windows(clips, count, count, lambda clip: clip._replace(frames=[])):
        own, there = window[count].frames, [n for n, clip in enumerate(window) if clip.frames]
        middles = (np.array(there) - count) * length + (length - 1) / 2
        distances = np.abs(np.arange(len(own))[:, None] - middles)
        nearest = distances.argsort(1, kind="stable")[:, :count]
        yield own, torch.stack([window[n].motion for n in there])[nearest].mean(1)


@torch.no_grad()
def _motion(network: Yowo, clips: list[list[_Frame]]) -> Tensor:
    squares = _on_device(network, [frame.square for clip in clips for frame in clip])
    return network.motion(squares.unflatten(0, (len(clips), -1)))


def _on_device(network: Yowo, squares: list[Picture]) -> Tensor:
    return torch.from_numpy(np.stack(squares)).to(network.anchors.device)


def select_boxes(raw: GridOutput, anchors: Tensor, shape: tuple[int, ...]) -> list[Detections]:
    """Drops low scores, then applies NMS, which ignores the class and ranks by objectness."""
    parts = decode_boxes(raw, anchors).clamp(0, 1), raw.objectness, raw.logits.softmax(-1)
    arrays, found = [part.flatten(1, 3).cpu().double().numpy() for part in parts], []
    for boxes, objectness, probabilities in zip(*arrays, strict=True):
        likely = np.flatnonzero(objectness * probabilities.max(1) > MIN_SCORE)
        kept = likely[suppress_boxes(boxes[likely], objectness[likely], _NMS_IOU, _MAX_BOXES)]
        found.append(
            Detections(boxes[kept] * (shape[1::-1] * 2), objectness[kept], probabilities[kept])
        )
    return found
