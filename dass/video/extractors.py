"""Runs a video through a backbone, to get a vector for each frame."""

import array
import pkgutil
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
from dass.video.clock import ticks_before
from dass.video.colours import Picture
from dass.video.decoding import ImageFolder, VideoFile
from dass.video.hub import HubBackbone
from dass.video.pipeline import Backbone, prefetch

DEFAULT_BACKBONE = "microsoft/xclip-base-patch32"
# Backbones that take files of weights. Each is imported by name, so it may build on this package.
_NAMED_BACKBONES = {
    "i3d": "dass.video.i3d:I3DBackbone",
    "two-stream": "dass.video.two_stream.features:TwoStreamBackbone",
}


def expected_vectors(video: VideoFile | ImageFolder, fps: float | None) -> int:
    return ticks_before(video.extent.seconds, fps) if fps else video.extent.frames


class Extractor:
    """A backbone that turns each frame of a video into a feature vector."""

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
        """Loads the network that turns each frame into a vector.

        Args:
            backbone: "i3d", "two-stream", or a model's name on the Hugging Face hub or its folder.
            weights: For i3d, each stream's file. For two-stream, the run folder.
            motion: Whether to run a hub model on optical flow too, and append that vector.
            size: The side of a hub model's input, in pixels. By default the model's own.
            revision: The hub model's revision. By default the latest.
            device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        """
        where, paths = choose_device(device), [Path(path) for path in weights]
        self.backbone: Backbone
        if (kind := backbone.lower()) in _NAMED_BACKBONES:
            if motion or size:
                raise DassError(f"{kind} has its own motion stream and size; leave those out")
            self.backbone = pkgutil.resolve_name(_NAMED_BACKBONES[kind])(paths, where)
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
        """Rebuilds the extractor that had these `settings`. Pass `weights` if its files moved."""
        given = {key: value for key, value in settings.items() if key not in ("digest", "scaling")}
        if weights:
            given |= {"weights": weights} if "weights" in given else {"backbone": str(weights[0])}
        if not given.get("weights", given["backbone"]):
            raise DassError("the run does not say where its backbone is; pass --weights")
        for place in given.get("weights", [given["backbone"]]):
            if Path(place).is_absolute() and not Path(place).exists():
                raise DassError(f"{place}: the run's backbone is no longer there; pass --weights")
        extractor = Extractor(**given, device=device)
        if isinstance(extractor.backbone, HubBackbone):
            extractor.backbone.scale_by(settings.get("scaling"))
        if cause := difference(extractor.settings, settings):
            raise DassError(f"the run's features cannot be reproduced with {cause}")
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
        with (
            closing(prefetch(self.backbone.prepare(pictures()))) as batches,
            torch.inference_mode(),
        ):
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
            video.colours,
        )
