"""Loads pretrained models from the Hugging Face hub or a local folder, with transformers."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dass.errors import DassError, one_line


@contextmanager
def loading(name: str) -> Iterator[Any]:
    """Yields a silenced `transformers`, and turns its errors into a DassError about `name`."""
    # Imported here because it takes seconds.
    import transformers

    logging = transformers.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    # The hub's client, safetensors and each model have errors of their own.
    except Exception as error:
        raise DassError(f"{name}: cannot be loaded: {one_line(error)}") from error
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def load_model(name: str, revision: str | None) -> tuple[Any, str, str | None]:
    """Returns the model, with the name and revision that load exactly this model again."""
    with loading(name) as transformers:
        if Path(name).is_dir():
            name, revision = str(Path(name).resolve()), None
        else:
            config = transformers.utils.cached_file(name, "config.json", revision=revision)
            revision = Path(config).parent.name
        model, report = transformers.AutoModel.from_pretrained(
            name,
            revision=revision,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
        )
    for key in sorted(report["missing_keys"]):
        if "pooler" not in key:
            raise DassError(f"{name}: has no weights for {key}")
        # The pooler is unused, and its random initial values would change the digest.
        model.state_dict()[key].zero_()
    return model.eval(), name, revision


class Scaling(NamedTuple):
    """A model's input is (picture[channels] - mean) / deviation, for RGB levels from 0 to 255."""

    channels: list[int]
    mean: list[float]
    deviation: list[float]


def measure_processor(name: str, revision: str | None, side: int) -> tuple[Scaling, int]:
    """Runs the model's own image processor on plain squares, to learn what it does to colours.

    Returns:
        Its scaling, and the side of the pictures that it gives.
    """
    from PIL import Image

    # Black, the three primaries, and a colour that checks the result.
    colours = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (200, 30, 110)]
    with loading(name) as transformers:
        # The processors that use Pillow need no torchvision.
        processor = transformers.AutoImageProcessor.from_pretrained(
            name, revision=revision, use_fast=False, trust_remote_code=False
        )
        squares = (Image.new("RGB", (side, side), colour) for colour in colours)
        outputs = [processor(square, return_tensors="pt")["pixel_values"] for square in squares]
        height, width = outputs[0].shape[-2:]
        centres = [x.reshape(-1, 3, height, width)[0, :, height // 2, width // 2] for x in outputs]
    black, *primaries, mixed = (centre.double().numpy() for centre in centres)
    gains = (np.array(primaries) - black) / 255
    channels = np.abs(gains).argmax(0)
    gain = gains[channels, range(3)]
    expected = black + gain * np.array(colours[-1])[channels]
    if sorted(channels) != [0, 1, 2] or not (np.abs(mixed - expected) < 0.1 * np.abs(gain)).all():
        raise DassError(f"{name}: its image processor does more than scale each channel")
    mean, deviation = ([float(f"{v:.6g}") for v in row] for row in (0 - black / gain, 1 / gain))
    return Scaling(channels.tolist(), mean, deviation), int(height)


def digest_of(state: Mapping[str, Tensor]) -> str:
    """Hashes the weights' values but not their keys, which libraries rename between releases."""
    floats = (
        t.detach().cpu().float().contiguous() for t in state.values() if t.is_floating_point()
    )
    parts = sorted(hashlib.sha256(tensor.numpy().data).digest() for tensor in floats)
    return hashlib.sha256(b"".join(parts)).hexdigest()
