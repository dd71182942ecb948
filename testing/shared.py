"""Golden vectors and real data, which live outside the repository."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("DASS_TEST_DATA") or ROOT.parent / "shared")


def shared(relative):
    """The path of a file or folder in the data folder.

    The calling test is skipped if there is no data folder, and fails if the folder lacks the path.
    """
    path = SHARED / relative
    if not path.exists():
        stop = pytest.fail if SHARED.is_dir() else pytest.skip
        stop(f"{relative} is not in {SHARED}; set DASS_TEST_DATA to the folder that has it")
    return path


def golden(name):
    with np.load(shared(f"golden/{name}.npz"), allow_pickle=False) as file:
        return {
            key: str(file[key]) if key == "config" else torch.from_numpy(file[key])
            for key in file.files
        }


def golden_state(arrays):
    return {key.removeprefix("state/"): v for key, v in arrays.items() if key.startswith("state/")}
