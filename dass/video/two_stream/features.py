"""A Two-Stream run's last hidden layers as each frame's features."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dass.errors import DassError
from dass.pretrained import digest_of
from dass.video.backbone import Batch, channels_first
from dass.video.decoding import Picture
from dass.video.flow import Moving, with_flow
from dass.video.pipeline import batched, windows, with_short_side
from dass.video.two_stream.classifier import load
from dass.video.two_stream.stacking import Sample, as_batch, stacked

# Both ends of the frame and its middle.
_CROPS = 3
_FRAMES_AT_ONCE = 8


class TwoStreamBackbone:
    def __init__(self, weights: Sequence[Path], device: torch.device) -> None:
        if len(weights) != 1:
            raise DassError("two-stream needs --weights RUN, the folder of dass two-stream train")
        classifier = load(weights[0], device)
        self.network, self.config, self.device = (
            classifier.network,
            classifier.record.config,
            device,
        )
        self.channels, self.uses_motion = 2 * self.config.widths[-1], True
        self.settings: dict[str, Any] = {
            "backbone": "two-stream",
            "weights": [str(weights[0].resolve())],
            "digest": digest_of(self.network.state_dict()),
        }

    def prepare(self, pictures: Iterable[Picture]) -> Iterator[Batch]:
        config, half = self.config, self.config.length // 2
        scaled = (with_short_side(picture, config.short_side) for picture in pictures)
        moving = with_flow(scaled, config.flow, config.bidirectional)
        around = windows(moving, half, config.length - half - 1, _still)
        for batch in batched(around, _FRAMES_AT_ONCE):
            yield as_batch([crop for window in batch for crop in self._crops(window, half)])

    def _crops(self, window: list[Moving], middle: int) -> list[Sample]:
        """The stack is centred on its frame, so that boundaries are not seen early."""
        forward, backward = [each.forward for each in window], []
        if self.config.bidirectional:
            forward = forward[middle:]
            backward = [m.backward for m in window[middle:0:-1] if m.backward is not None]
        sample = Sample(window[middle].picture, stacked(forward, backward, self.config))
        low, right = (size - self.config.crop for size in sample.picture.shape[:2])
        return [
            sample.cropped(low * n // 2, right * n // 2, self.config.crop) for n in range(_CROPS)
        ]

    def embed(self, batch: Batch) -> Tensor:
        streams = self.network.features(*(channels_first(x, self.device) for x in batch))
        return torch.cat(streams, 1).view(-1, _CROPS, self.channels).mean(1)


def _still(end: Moving) -> Moving:
    return Moving(end.picture, np.zeros_like(end.forward), np.zeros_like(end.forward))
