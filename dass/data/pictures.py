"""Image files, upright as a viewer shows them."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from dass.errors import DassError

MAX_PIXELS = 8192 * 8192


def read_picture(path: Path, mode: str = "RGB") -> NDArray[np.uint8]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DassError(f"{path}: is past the limit of 8192 × 8192")
            if image.mode.startswith(("I", "F")):
                raise DassError(f"{path}: has more than 8 bits a pixel; scale it to 8")
            return np.array(ImageOps.exif_transpose(image).convert(mode))
    except (OSError, Image.DecompressionBombError) as error:
        raise DassError(f"{path}: not an image that can be read") from error
