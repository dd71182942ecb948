"""Times an epoch of the default recipe against one of four stages without any of it."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.work import CLASSES, FOUR_STAGES, INPUTS
from dass.data.dataset import DataSet
from dass.data.options import ReadOptions
from dass.files import write_atomically
from dass.runs.processes import ProcessGroup
from dass.training import TrainConfig
from dass.training.planning import plan_run
from dass.training.trainer import Trainer

_VIDEOS, _SEGMENTS, _ROUNDS = 8, 20, 5


def write_data(root: Path, channels: int, frames: int) -> None:
    """Classes that separate and keep their order, so that all of the augmentation runs."""
    random = np.random.default_rng(0)
    means, names = random.normal(size=(channels, CLASSES)), [f"v{n}" for n in range(_VIDEOS + 1)]
    labels = np.repeat(np.arange(_SEGMENTS) % CLASSES, frames // _SEGMENTS)
    (root / "features").mkdir()
    for name in names:
        features = means[:, labels] + random.normal(size=(channels, frames))
        np.save(root / f"features/{name}.npy", np.ascontiguousarray(features, np.float32))
        write_atomically(root / f"groundTruth/{name}.txt", "".join(f"c{n}\n" for n in labels))
    write_atomically(root / "splits/train.split1.bundle", "\n".join(names[1:]))
    write_atomically(root / "splits/test.split1.bundle", names[0])


def seconds_a_step(root: Path) -> list[float]:
    data, trainers = DataSet(root, ReadOptions()), []
    for config in (
        TrainConfig(str(root), adapt=False),
        TrainConfig(str(root), model="mstcn", options=FOUR_STAGES),
    ):
        trainers.append(Trainer(*plan_run(config, data), ProcessGroup(torch.device("cpu"))))
        trainers[-1].prepare()

    def epoch(trainer: Trainer) -> float:
        start = time.perf_counter()
        trainer.run_epoch(lambda: None)
        return (time.perf_counter() - start) / _VIDEOS

    rounds = [[epoch(trainer) for trainer in trainers] for _ in range(_ROUNDS)]
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for channels, frames in ((128, 1000), (INPUTS, 6000)):
        with tempfile.TemporaryDirectory() as folder:
            write_data(Path(folder), channels, frames)
            default, plain = seconds_a_step(Path(folder))
        print(f"{channels} × {frames}: {1000 * default:.0f} ms against {1000 * plain:.0f} ms")
