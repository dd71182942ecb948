"""The choice of clips from the training spans, and the ceiling on the scores."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from dass import moments
from dass.data.feature_files import wrap_features
from dass.files import write_atomically
from dass.metrics.spans import Instance
from dass.moments import Config
from dass.moments.corpus import Annotated
from dass.moments.resolution import ceiling, choose_clips, describe_ceiling
from dass.progress import Monitor
from tests.moments.test_runs import write_data


def videos_with(*spans):
    features = wrap_features(np.zeros((1024, 2))).for_width(2, None)
    return [Annotated("v", features, [Instance("a", *span) for span in spans])]


@pytest.mark.parametrize(
    ("changes", "length", "clips"),
    [
        ({}, 16, 64),
        ({}, 8, 128),
        ({}, 4, 256),
        ({}, 1, 256),
        ({"width": 256}, 4, 128),
        ({"thresholds": (0.3,)}, 8, 64),
        ({"model": "s-2d-tan"}, 16, 128),
        ({"model": "s-2d-tan"}, 4, 256),
    ],
)
def test_the_fewest_clips_that_reach_the_spans_are_chosen_within_bounds(changes, length, clips):
    videos = videos_with((0, 512), (512, 512 + length))
    assert choose_clips(Config.preset(**changes), videos, Monitor()) == clips


def test_the_ceiling_compares_as_each_models_scores_do():
    videos, config = videos_with((0, 512), (0, 8)), Config.preset(clips=64)
    reached = ceiling(config, videos)
    assert reached == {"IoU>0.3": 100, "IoU>0.5": 50, "IoU>0.7": 50}
    assert "is low: with 64 clips" in describe_ceiling(config, reached)
    reached = ceiling(Config.preset(model="s-2d-tan", clips=64), videos)
    assert (reached["IoU>=0.5"], reached["IoU>=0.55"], len(reached)) == (100, 50, 10)


def test_only_training_spans_choose_and_a_low_ceiling_is_reported(dass, tmp_path):
    for name, length in (("long", 16), ("short", 8), ("test", 4)):
        labels = ["pour"] * length + ["background"] * (1024 - length)
        write_atomically(tmp_path / f"groundTruth/{name}.txt", "\n".join(labels))
        (tmp_path / "features").mkdir(exist_ok=True)
        np.save(tmp_path / f"features/{name}.npy", np.random.default_rng(length).random((3, 1024)))
    write_atomically(tmp_path / "splits/train.split1.bundle", "long\nshort")
    write_atomically(tmp_path / "splits/test.split1.bundle", "test")
    run = tmp_path / "run"
    result = dass("moments", "train", tmp_path, "--out", run, "--epochs", 1, "--option", "width=4")
    assert "Chose 128 clips" in result.err and moments.load(run).record.config.clips == 128
    assert "Ceiling IoU>0.7" in result.out and "The ceiling is low" in result.out
    reached = json.loads((run / "results.json").read_text())["ceiling"]
    assert reached == {"IoU>0.3": 100, "IoU>0.5": 0, "IoU>0.7": 0}


@pytest.mark.parametrize("model", ["2d-tan", "s-2d-tan"])
def test_a_stored_run_resumes_with_its_own_clips(tmp_path, model):
    run = shutil.copytree(
        Path(__file__).with_name("stored") / f"{model}_format_1", tmp_path / "run"
    )
    stored = moments.load(run).record.config
    config = Config(**vars(stored) | {"clips": None, "epochs": stored.epochs + 1})
    assert moments.train(write_data(tmp_path / "data", 5), run, config, resume=True).epoch == 4
    assert moments.load(run).record.config.clips == stored.clips
