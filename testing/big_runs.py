"""Stored runs whose weights are too big to keep: their names and shapes stand in for them.

Never regenerate one: add a folder for each new format.
"""

import json
import shutil

import numpy as np
import safetensors.torch
import torch


def unpack_run(stored, run):
    """Gives what the run is expected to compute."""
    shutil.copytree(stored, run)
    expected, tensors = json.loads((run / "expected.json").read_text()), {}
    # This generator's stream is frozen.
    random = np.random.RandomState(0)
    for name, shape in expected["shapes"].items():
        scale = np.sqrt(6 / np.prod(shape[1:]))
        values = (
            random.uniform(-scale, scale, shape) if shape[1:] else random.uniform(0.2, 0.4, shape)
        )
        is_positive = name.endswith(("anchors", "deviation"))
        tensors[name] = torch.tensor(np.abs(values) / 4 if is_positive else values).float()
    safetensors.torch.save_file(tensors, run / "checkpoint.safetensors", {"losses": "[1.0]"})
    return expected
