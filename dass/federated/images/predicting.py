"""`dass predict` and `dass eval` for a run on images."""

from pathlib import Path

import numpy as np
from PIL import Image

from dass.data.video_files import read_picture
from dass.errors import DassError
from dass.federated.images.data import ImageScores, read_images, read_pixels
from dass.federated.images.run import ImageModel
from dass.files import refuse_existing, replacing
from dass.report.timeline import class_levels


def predict_file(model: ImageModel, source: Path, out: Path, overwrite: bool = False) -> None:
    """Predicts each pixel's class, and writes the result.

    Args:
        model: The trained run.
        source: One picture, or an .npz file with the array `images`.
        out: For a picture, a .png file whose palette indices are the classes. For an .npz file, an
            .npz file with `labels` (images, height, width) and the names of the `classes`.
        overwrite: Replace `out` if it exists.
    """
    is_stack = source.suffix.lower() == ".npz"
    if out.suffix.lower() != (ending := ".npz" if is_stack else ".png"):
        raise DassError(f"{out}: for {source.name} the name must end in {ending}")
    refuse_existing(out, overwrite, source)
    if is_stack:
        pixels = read_pixels(source)
    else:
        picture = read_picture(source, mode={1: "L", 2: "LA", 4: "RGBA"}.get(model.channels, "RGB"))
        pixels = np.moveaxis(np.atleast_3d(picture), 2, 0)[None].copy()
    labels = model.predict(pixels, source)
    with replacing(out) as file:
        if is_stack:
            np.savez_compressed(file, labels=labels, classes=np.array(model.classes))
        else:
            image, colours = Image.fromarray(labels[0]), class_levels(model.classes)
            image.putpalette([level for name in model.classes for level in colours[name]])
            image.save(file, "PNG")


def evaluate(model: ImageModel, data: Path | None = None) -> ImageScores:
    """Scores a run on test images.

    Args:
        model: The trained run.
        data: A folder with mapping.txt and test.npz. The default is the run's own.

    Returns:
        The pixel accuracy, the mean IoU and each class's IoU, in percent.
    """
    root = data or Path(model.record.source or "")
    if not data and not (model.record.source and root.is_dir()):
        raise DassError("the run has no test images, or they have moved; pass --data")
    return model.score(read_images(root, "test"))
