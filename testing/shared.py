"""Golden vectors and real data, which live outside the repository."""

import json
import os
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import dass_kernels as dk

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
            key: str(file[key]) if file[key].dtype.kind == "U" else torch.from_numpy(file[key])
            for key in file.files
        }


def golden_state(arrays):
    return {key.removeprefix("state/"): v for key, v in arrays.items() if key.startswith("state/")}


def golden_case(name, variant, case):
    """The settings and weights of one of a file's several models, and one case's arrays."""
    arrays = golden(name)

    def under(prefix):
        return {key.removeprefix(prefix): v for key, v in arrays.items() if key.startswith(prefix)}

    return json.loads(arrays[f"{variant}config"]), under(f"{variant}state/"), under(variant + case)


@contextmanager
def supplying_dropout(arrays, monkeypatch):
    """If there are masks under `keep/`, each dropout takes the first unused one of its shape."""
    masks = [mask for key, mask in arrays.items() if key.startswith("keep/")]

    def dropout(x, p=0.5, training=True, inplace=False):
        if not (p and training):
            return x
        for index, mask in enumerate(masks):
            fits = [own for own in (mask, mask[None], mask.mT[None]) if own.shape == x.shape]
            if fits or (mask.dim() == 3 and mask.flatten(0, 1)[None].shape == x.shape):
                del masks[index]
                return x * (fits[0] if fits else mask.view(x.shape)) / (1 - p)
        raise AssertionError(f"no mask is left for {x.shape}")

    with monkeypatch.context() as patch, dk.backend("reference") if masks else nullcontext():
        patch.setattr(torch.nn.functional, "dropout", dropout)
        yield
    assert not masks
