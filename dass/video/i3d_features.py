"""The field's standard features: a pass of I3D over the 21 frames around each frame."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dass.errors import DassError
from dass.models.importing import read_state_dict
from dass.pretrained import digest_of
from dass.video import i3d
from dass.video.backbone import Batch, channels_first
from dass.video.decoding import Picture
from dass.video.flow import TV_L1, with_flow
from dass.video.pipeline import Number, batched, windows, with_short_side

_RADIUS, _SHORT_SIDE, _CROP, _MAX_FLOW = 10, 256, 224, 20


class I3DBackbone:
    def __init__(self, weights: Sequence[Path], device: torch.device) -> None:
        if len(weights) != 2:
            raise DassError("i3d needs two files: --weights RGB_FILE --weights FLOW_FILE")
        networks = {}
        for path in weights:
            state = read_state_dict(path)
            try:
                network = i3d.from_state(state)
            except ValueError as error:
                raise DassError(f"{path}: not I3D's weights: {error}") from error
            networks[next(network.parameters()).shape[1]] = network.to(device)
        if len(networks) == 1:
            raise DassError(f"{weights[1]}: is for the same stream as {weights[0]}")
        self.rgb, self.flow, self.device = networks[3], networks[2], device
        self.channels, self.uses_motion = 2 * i3d.CHANNELS, True
        self.settings: dict[str, Any] = {
            "backbone": "i3d",
            "weights": [str(path.resolve()) for path in weights],
            "digest": digest_of(torch.nn.ModuleList([self.rgb, self.flow]).state_dict()),
        }

    def prepare(self, pictures: Iterable[Picture]) -> Iterator[Batch]:
        # Flow is found at the video's own size, and its vectors are not scaled with it.
        frames = ((_cropped(m.picture), _cropped(m.forward)) for m in with_flow(pictures, TV_L1))
        around = windows(frames, _RADIUS, _RADIUS, lambda end: (end[0], np.zeros_like(end[1])))
        for batch in batched(around, 8 if self.device.type == "cuda" else 1):
            yield [np.array([[pair[n] for pair in window] for window in batch]) for n in (0, 1)]

    def embed(self, batch: Batch) -> Tensor:
        rgb, flow = (channels_first(array, self.device) for array in batch)
        flow = flow.clamp(-_MAX_FLOW, _MAX_FLOW) / _MAX_FLOW
        return torch.cat([self.rgb.features(rgb / 127.5 - 1), self.flow.features(flow)], 1)


def _cropped(image: NDArray[Number]) -> NDArray[Number]:
    image = with_short_side(image, _SHORT_SIDE, smooth=False)
    top, left = ((size - _CROP) // 2 for size in image.shape[:2])
    return image[top : top + _CROP, left : left + _CROP]
