"""A made-up data set, for the demo and for tests."""

from pathlib import Path

import numpy as np

from dass.data.classes import write_mapping
from dass.data.splits import Fold, write_folds
from dass.files import write_atomically

CLASSES = ("background", "take", "open", "pour", "stir", "close", "put")


def write_synthetic_data(
    root: Path, *, videos: int = 20, channels: int = 32, actions: int = 10, seed: int = 0
) -> None:
    """Writes a made-up data set in the MS-TCN layout, with seven classes and one split.

    Each class is a point in feature space, with so much noise that one frame alone does not
    identify it. The last fifth of the videos are the test set.

    Args:
        root: The folder to write into. It must not have `features` or `splits` yet.
        videos: The number of videos.
        channels: The length of a frame's feature vector. Features are (channels, frames).
        actions: The number of segments in each video, each 25 to 79 frames long.
        seed: The random seed.
    """
    random = np.random.default_rng(seed)
    centres = random.normal(size=(len(CLASSES), channels)) * 0.3
    (root / "features").mkdir(parents=True)
    names = [f"synthetic-{index + 1:02}" for index in range(videos)]
    for name in names:
        order = np.cumsum(random.integers(1, 3, actions)) % len(CLASSES)
        labels = np.repeat(order, random.integers(25, 80, actions))
        features = centres[labels].T + random.normal(size=(channels, len(labels)))
        np.save(root / "features" / f"{name}.npy", features.astype(np.float32))
        text = "".join(f"{CLASSES[label]}\n" for label in labels)
        write_atomically(root / "groundTruth" / f"{name}.txt", text)
    write_mapping(root / "mapping.txt", CLASSES)
    first_test = videos - max(1, videos // 5)
    write_folds(root, {1: Fold(names[:first_test], names[first_test:])})
