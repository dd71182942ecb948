"""Runs that earlier releases wrote. Never regenerate one: add a folder for each new format."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

import dass
from dass.files import write_atomically
from dass.training import train

FEATURES = np.sin(np.arange(36.0)).reshape(3, 12)


def write_data(root):
    (root / "features").mkdir(parents=True)
    for part in ("train", "test"):
        np.save(root / f"features/{part}.npy", FEATURES)
        write_atomically(root / f"groundTruth/{part}.txt", "background\n" * 5 + "pour\n" * 7)
        write_atomically(root / f"splits/{part}.split1.bundle", f"{part}.txt\n")
    write_atomically(root / "mapping.txt", "0 background\n1 pour\n")
    return root


def test_format_1_predicts_and_resumes(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "stored_runs/format_1", tmp_path / "run")
    expected = json.loads((run / "expected.json").read_text())
    predictor = dass.load(run)
    np.testing.assert_allclose(predictor.probabilities(FEATURES), expected["probabilities"], 1e-4)
    config = replace(predictor.record.config, data=str(write_data(tmp_path / "data")), epochs=4)
    train(config, run, resume=True)
    losses = json.loads((run / "results.json").read_text())["losses"]
    np.testing.assert_allclose(losses, expected["losses_when_resumed"], 1e-4)
