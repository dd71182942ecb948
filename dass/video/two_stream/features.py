"""Uses the last hidden layers of a Two-Stream run as frame features."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dass.errors import DassError
from dass.pretrained import digest_of
from dass.video.colours import Picture
from dass.video.flow import FlowFrame, with_flow
from dass.video.pipeline import Batch, as_batch, batched, channels_first, windows, with_short_side
from dass.video.two_stream.classifier import load
from dass.video.two_stream.clips import Sample, stacked

# Features are averaged over crops at both ends and in the middle of the frame.
_CROPS = 3
_FRAMES_AT_ONCE = 8


class TwoStreamBackbone:
    def __init__(self, weights: Sequence[Path], device: torch.device) -> None:
        if len(weights) != 1:
            raise DassError("two-stream needs --weights RUN, a run of dass two-stream train")
        classifier = load(weights[0], device)
        self.network, self.config = classifier.network, classifier.record.config
        self.device = device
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

    def _crops(self, window: list[FlowFrame], middle: int) -> list[Sample]:
        """Centres the flow stack on its frame, so that boundaries do not appear early."""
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


def _still(end: FlowFrame) -> FlowFrame:
    return FlowFrame(end.picture, np.zeros_like(end.forward), np.zeros_like(end.forward))
