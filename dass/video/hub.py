"""Frame features from a pretrained model on the Hugging Face hub or in a local folder."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import dass_kernels
from dass.errors import DassError, one_line
from dass.pretrained import digest_of, load_model, loading, measure_processor
from dass.video.colours import Picture
from dass.video.flow import DIS, Field, with_flow
from dass.video.pipeline import Batch, as_batch, batched, channels_first, resized

SIZES = range(32, 1025)
_BATCH = {"cpu": 8, "cuda": 64}
# A movement of this fraction of the image per frame fills three quarters of the colour range.
_TYPICAL_MOTION = 1 / 56


class HubBackbone:
    def __init__(
        self, name: str, revision: str | None, motion: bool, size: int | None, device: torch.device
    ) -> None:
        if size is not None and size not in SIZES:
            raise DassError(f"size must be from {SIZES[0]} to {SIZES[-1]}, not {size}")
        model, name, revision = load_model(name, revision)
        with loading(name) as transformers:
            read = transformers.ImageProcessingMixin.get_image_processor_dict
            processing, _ = read(name, revision=revision)
        network = getattr(model, "vision_model", model)
        self.network, self.device, self.uses_motion = network.to(device).eval(), device, motion
        if device.type == "cpu" and dass_kernels.explain().backend == "cpu":
            for layer in (m for m in network.modules() if type(m) is nn.Linear):
                layer.__class__ = _FusedLinear
        # X-CLIP attends across the frames of a clip of this length. Image models have none.
        self.clip: int = getattr(network.config, "num_frames", 1)
        self.stated = stated = _stated_scaling(processing, device)
        scaling, own_size = _preprocessing(name, revision, _stated_size(processing), stated)
        self.size = size or own_size
        self.settings: dict[str, Any] = {
            "backbone": name,
            "revision": revision,
            "digest": digest_of(dict(network.named_parameters()) | stated._asdict()),
            "motion": motion,
            "size": self.size,
        }
        self.scale_by(scaling)
        self.channels = self._probe(name) * (1 + motion)

    def scale_by(self, scaling: Mapping[str, Any] | None) -> None:
        """Sets the input's `Scaling`. None means the stated mean and deviation, as in 0.5.0."""
        self.settings.pop("scaling", None)
        self.order, (self.mean, self.deviation) = [0, 1, 2], self.stated
        if scaling:
            self.settings["scaling"], self.order = scaling, scaling["channels"]
            self.mean, self.deviation = (
                torch.tensor(scaling[key], device=self.device).view(3, 1, 1)
                for key in ("mean", "deviation")
            )

    def prepare(self, pictures: Iterable[Picture]) -> Iterator[Batch]:
        # Squeeze the whole frame, because a crop would lose what happens at the sides.
        squares = (resized(picture, self.size, self.size) for picture in pictures)
        frames: Iterator[list[Picture]] = ([square] for square in squares)
        if self.uses_motion:
            frames = ([m.picture, as_picture(m.forward)] for m in with_flow(squares, DIS))
        for batch in batched(frames, max(1, _BATCH[self.device.type] // self.clip) * self.clip):
            yield as_batch(batch)

    def embed(self, batch: Batch) -> Tensor:
        return torch.cat([self._vectors(channels_first(x, self.device)) for x in batch], 1)

    def _vectors(self, x: Tensor) -> Tensor:
        frames = len(x)
        if missing := -frames % self.clip:
            x = torch.cat([x, x[-1:].expand(missing, -1, -1, -1)])
        x = x if self.order == [0, 1, 2] else x[:, self.order]
        output = self.network(pixel_values=(x - self.mean) / self.deviation)
        states: Tensor = output.last_hidden_state[:frames]
        if states.ndim == 4:
            return states.mean((2, 3))
        return torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)

    def _probe(self, name: str) -> int:
        x = torch.linspace(0, 255, 3 * self.size**2, device=self.device)
        try:
            with torch.inference_mode():
                first, second = (self._vectors(x.view(1, 3, self.size, -1)) for _ in range(2))
        except (RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
            raise DassError(
                f"{name}: does not take images of {self.size} × {self.size}: {one_line(error)}"
            ) from error
        if not torch.allclose(first, second, 1e-3, 1e-3):
            raise DassError(
                f"{name}: gives different features on each call; choose another backbone"
            )
        return first.shape[1]


class _FusedLinear(nn.Linear):
    """A linear layer on the DASS kernel, which is twice as fast as torch's on AMD processors."""

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(1, -1, self.in_features).mT
        y = dass_kernels.projection(rows, self.weight[..., None], self.bias, channels_last=True)
        return y.mT.reshape(*x.shape[:-1], self.out_features)


def as_picture(field: Field) -> Picture:
    """Draws a flow field: red is motion to the right, green is motion down, blue is speed."""
    scaled = field / np.float32(_TYPICAL_MOTION * len(field))
    speed = np.hypot(scaled[..., :1], scaled[..., 1:])
    levels = np.concatenate([0.5 + 0.5 * np.tanh(scaled), np.tanh(speed)], 2)
    return np.asarray(np.rint(255 * levels), np.uint8)


class _Stated(NamedTuple):
    mean: Tensor
    deviation: Tensor


def _stated_scaling(processing: dict[str, Any], device: torch.device) -> _Stated:
    """Reads the processor's settings file, which tells the whole of it for most models."""
    stated = processing.get("image_mean", 0.5), processing.get("image_std", 0.5)
    if not processing.get("do_normalize", True):
        stated = 0.0, 1.0
    return _Stated(*(255 * torch.tensor(values, device=device).view(-1, 1, 1) for values in stated))


def _preprocessing(
    name: str, revision: str | None, size: int, stated: _Stated
) -> tuple[dict[str, Any] | None, int]:
    """Returns the processor's scaling, or None if it equals the stated one, and its size."""
    try:
        scaling, size = measure_processor(name, revision, size)
    except DassError as error:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        warnings.warn(
            f"{name}: its image processor cannot be followed, so only its stated mean and "
            f"deviation are applied: {one_line(cause)}",
            stacklevel=1,
        )
        return None, size
    is_stated = scaling.channels == [0, 1, 2] and all(
        np.allclose(own, values.flatten().tolist(), rtol=1e-4, atol=1e-4)
        for own, values in zip(scaling[1:], stated, strict=True)
    )
    return None if is_stated else scaling._asdict(), size


def _stated_size(processing: dict[str, Any]) -> int:
    cropped = processing.get("do_center_crop") and processing.get("crop_size")
    size = cropped or processing.get("size") or 224
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge") or 224
    return int(size)
