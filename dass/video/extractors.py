"""A backbone, and one video's way through it."""

import array
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from dass.data import limits
from dass.data.origins import Origin, difference
from dass.devices import choose_device
from dass.errors import DassError
from dass.progress import Monitor
from dass.video.backbone import Backbone
from dass.video.clock import ticks_before
from dass.video.decoding import ImageFolder, Picture, VideoFile
from dass.video.hub import HubBackbone
from dass.video.i3d_features import I3DBackbone
from dass.video.pipeline import ahead
from dass.video.two_stream.features import TwoStreamBackbone

DEFAULT_BACKBONE = "microsoft/xclip-base-patch32"


def expected_vectors(video: VideoFile | ImageFolder, fps: float | None) -> int:
    return ticks_before(video.extent.seconds, fps) if fps else video.extent.frames


class Extractor:
    def __init__(
        self,
        backbone: str = DEFAULT_BACKBONE,
        *,
        weights: Sequence[Path | str] = (),
        motion: bool = False,
        size: int | None = None,
        revision: str | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        """`backbone` is "i3d", "two-stream", or a model's name on the hub or its folder."""
        where, paths = choose_device(device), [Path(path) for path in weights]
        self.backbone: Backbone
        if (kind := backbone.lower()) in ("i3d", "two-stream"):
            if motion or size:
                raise DassError(f"{kind} has its own motion stream and size; leave those out")
            self.backbone = (I3DBackbone if kind == "i3d" else TwoStreamBackbone)(paths, where)
        elif paths:
            raise DassError("--weights is for --backbone i3d or two-stream")
        else:
            self.backbone = HubBackbone(backbone, revision, motion, size, where)

    @staticmethod
    def like(
        settings: Mapping[str, Any],
        weights: Sequence[Path | str] = (),
        device: str | torch.device | None = None,
    ) -> "Extractor":
        """The one that had these `settings`. `weights` says where its files or folder are now."""
        given = {key: value for key, value in settings.items() if key != "digest"}
        if weights:
            given |= {"weights": weights} if "weights" in given else {"backbone": str(weights[0])}
        if not given.get("weights", given["backbone"]):
            raise DassError("the run does not say where its backbone is; pass --weights")
        for place in given.get("weights", [given["backbone"]]):
            if Path(place).is_absolute() and not Path(place).exists():
                raise DassError(f"{place}: the run's backbone is no longer there; pass --weights")
        extractor = Extractor(**given, device=device)
        if cause := difference(extractor.settings, settings):
            raise DassError(f"the run's features cannot be repeated with {cause}")
        return extractor

    @property
    def settings(self) -> dict[str, Any]:
        return self.backbone.settings

    def write(
        self, video: VideoFile | ImageFolder, file: BinaryIO, fps: float | None, monitor: Monitor
    ) -> Origin:
        """Appends each frame's vector in float32, or those of `fps` frames a second."""
        expected = expected_vectors(video, fps)
        limits.check_extent((expected, self.backbone.channels), video.path)
        if fps and fps > 1.1 * video.extent.fps and self.backbone.uses_motion:
            warnings.warn(
                f"{video.path}: has {video.extent.fps:.3g} frames a second, so at {fps:g} some "
                "repeat and show no motion",
                stacklevel=1,
            )
        times, picked = array.array("d"), array.array("q")

        def pictures() -> Iterator[Picture]:
            for index, frame in enumerate(video.frames()):
                times.extend([frame.end] if index else [frame.start, frame.end])
                due = ticks_before(frame.end - times[0], fps) if fps else index + 1
                if copies := due - len(picked):
                    picked.extend([index] * copies)
                    yield from [frame.item()] * copies

        monitor.started(video.path.name, expected)
        with closing(ahead(self.backbone.prepare(pictures()))) as batches, torch.inference_mode():
            for batch in batches:
                vectors = self.backbone.embed(batch)
                if not vectors.isfinite().all():
                    raise DassError(f"{video.path}: the backbone's features are not finite")
                file.write(vectors.cpu().numpy().tobytes())
                monitor.advanced(len(vectors))
        return Origin(
            self.settings,
            video.digest(),
            self.backbone.channels,
            np.array(times),
            np.array(picked),
            fps,
        )
