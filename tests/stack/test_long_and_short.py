"""Long recordings train in windows, and short ones in batches."""

import json
from dataclasses import replace

import numpy as np
import pytest

from dass import DassError
from dass.data import write_synthetic_data
from dass.data.dataset import DataSet, Video
from dass.data.feature_files import wrap_features
from dass.training import TrainConfig, adapting, steps, train
from dass.training.batches import in_windows
from dass.training.planning import plan_run
from testing.models import SMALL
from tests.stack.conftest import assert_same_weights


def planned(config):
    return plan_run(config, DataSet(config.data, config.reading()))[0]


@pytest.mark.parametrize(("most", "count"), [(0, 1), (334, 1), (333, 2), (100, 4)])
def test_windows_hold_each_frame_once_with_its_label(most, count):
    stored = wrap_features(np.arange(2000.0).reshape(2, 1000)).for_width(2, None)
    windows = in_windows([Video("a", stored, np.arange(1000)).every(3)], most)
    assert len(windows) == count and all(len(own.labels) <= (most or 334) for own in windows)
    assert np.concatenate([own.labels for own in windows]).tolist() == list(range(0, 1000, 3))
    assert all((own.features()[0] == own.labels).all() for own in windows)


def test_a_window_without_labels_is_left_out():
    stored = wrap_features(np.zeros((2, 90))).for_width(2, None)
    labels = np.repeat([0, -100, 1], 30)
    assert [own.labels[0] for own in in_windows([Video("a", stored, labels)], 30)] == [0, 1]


@pytest.mark.parametrize("model", ["dass", "mstcn"])
def test_no_step_passes_the_bound_and_the_run_resumes(config, tmp_path, monkeypatch, model):
    seen, run = [], steps.Step.run
    monkeypatch.setattr(
        steps.Step, "run", lambda step, batch: seen.append(batch.labels.numel()) or run(step, batch)
    )
    config = replace(config, model=model, epochs=2)
    train(replace(config, max_frames=64), tmp_path / "whole", device="cpu")
    assert len(seen) > 2 * 5 * 2 and max(seen) <= 1.25 * 64
    train(replace(config, max_frames=64, epochs=1), tmp_path / "parts", device="cpu")
    train(config, tmp_path / "parts", resume=True, device="cpu")
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")


def test_only_a_long_recording_gets_short_windows(config, tmp_path):
    assert planned(config).config.max_frames == 32_768
    write_synthetic_data(tmp_path / "long", videos=2, channels=2, actions=700)
    long = TrainConfig(str(tmp_path / "long"))
    assert planned(long).config.max_frames == 4096 and "max_frames" in planned(long).choices
    assert planned(replace(long, max_frames=0)).config.max_frames == 0
    assert planned(replace(long, model="mstcn")).config.max_frames == 32_768


def test_many_short_recordings_share_steps_and_a_resumed_run_keeps_its_batches(
    tmp_path, monkeypatch
):
    write_synthetic_data(tmp_path / "data", videos=30, channels=4, actions=2)
    config = TrainConfig(str(tmp_path / "data"), options=SMALL, epochs=1)
    train(config, tmp_path / "single")
    monkeypatch.setattr(adapting, "_STEPS", 90)
    train(config, tmp_path / "batched")
    for name, size in (("single", 1), ("batched", 4)):
        train(replace(config, epochs=2), tmp_path / name, resume=True)
        stored = json.loads((tmp_path / name / "run.json").read_text())
        assert stored["config"]["batch_size"] == size
    assert planned(replace(config, accumulate=2)).config.batch_size == 2
    assert planned(replace(config, batch_size=3)).config.batch_size == 3


def test_a_feature_file_that_changes_under_a_run_is_refused(data):
    video = DataSet(data, TrainConfig("").reading()).split(1).train[0]
    np.save(video.path, np.zeros((10, 5000), np.float32))
    with pytest.raises(DassError, match="has changed since it was first read"):
        video.features()
