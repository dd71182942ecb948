import numpy as np
import pytest
import torch

from dass.files import write_atomically
from dass.tubes import Config, Tube
from dass.tubes.boxes import Detections
from testing.films import write_film
from tests.stack.conftest import dass  # noqa: F401

HEIGHT, WIDTH = 64, 96
COLOURS = {"dark": 110, "bright": 255}


def scene(seed, frames=24):
    """A block drifts across, and changes its action halfway. Gives pictures and rows of boxes."""
    random = np.random.default_rng(seed)
    actions = list(COLOURS)[:: 1 if seed % 2 else -1]
    (x, y), speed = random.integers((25, 2), (45, 26)), random.choice([-1, 1])
    pictures, rows = np.zeros((frames, HEIGHT, WIDTH, 3), np.uint8), []
    for frame in range(frames):
        left, action = x + speed * frame, actions[2 * frame >= frames]
        pictures[frame, y : y + 36, left : left + 26] = COLOURS[action]
        if action == "dark":
            pictures[frame, y + 8 : y + 28, left + 6 : left + 20] = 0
        rows.append(f"{frame + 1},{action},{left},{y},{left + 26},{y + 36}\n")
    return list(pictures), rows


def write_scenes(root, count=6):
    for seed in range(count):
        pictures, rows = scene(seed)
        # Lossless, since x264 otherwise gives other pixels from run to run.
        write_film(root / f"videos/v{seed}.mp4", pictures, crf="0")
        write_atomically(root / f"boxes/v{seed}.csv", "".join(["frame,class,x1,y1,x2,y2\n", *rows]))
    return root


@pytest.fixture
def data(tmp_path):
    return write_scenes(tmp_path / "data", 3)


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    """ResNet-18's architecture, narrow and untrained."""
    import transformers

    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 8], "depths": [1, 2, 1, 1]}
    model = transformers.ResNetModel(transformers.ResNetConfig(layer_type="basic", **sizes))
    model(torch.randn(4, 3, 64, 64))
    model.save_pretrained(folder := tmp_path_factory.mktemp("resnet"))
    return str(folder)


@pytest.fixture(scope="session")
def config(resnet):
    return Config.preset(backbone=resnet, size=64, length=2, steps=3, batch_size=2, bank_length=4)


def tube(label, start, boxes, score=1.0):
    return Tube(label, start, np.array(boxes, float), np.full(len(boxes), score))


def found(*rows):
    """Each is a box, its objectness and two probabilities."""
    table = np.array(rows, float).reshape(-1, 7)
    return Detections(table[:, :4], table[:, 4], table[:, 5:])
