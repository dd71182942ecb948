import errno
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import dass
from dass import DassError
from dass.files import locked
from dass.runs import loop
from dass.runs.record import SegmentationFolder
from dass.training import Monitor, TrainConfig, evaluate_run, train
from testing.shared import shared
from tests.stack.conftest import assert_same_weights, snapshot


class StopAtStep(Monitor):
    def __init__(self, step):
        self.left = step

    def finished_step(self):
        self.left -= 1
        if self.left == 0:
            raise KeyboardInterrupt


def test_the_seed_alone_decides_the_weights(config, run, tmp_path):
    torch.manual_seed(99)
    state = torch.get_rng_state()
    train(config, tmp_path / "again")
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_weights(run, tmp_path / "again")
    train(replace(config, seed=1), tmp_path / "other")
    with pytest.raises(AssertionError):
        assert_same_weights(run, tmp_path / "other")


@pytest.mark.parametrize("step", [2, 8])
def test_stopping_and_resuming_changes_nothing(config, run, tmp_path, step):
    with pytest.raises(KeyboardInterrupt):
        train(config, tmp_path / "stopped", monitor=StopAtStep(step))
    if step > 5:
        assert "after 1 of 3 epochs" in evaluate_run(tmp_path / "stopped").notes[-1]
    train(config, tmp_path / "stopped", resume=True)
    assert_same_weights(run, tmp_path / "stopped")


def test_a_finished_run_can_train_longer(config, run, tmp_path):
    train(replace(config, epochs=1), tmp_path / "longer")
    assert train(config, tmp_path / "longer", resume=True).epoch == 3
    assert_same_weights(run, tmp_path / "longer")


def test_resuming_refuses_other_settings_or_data(config, data, run):
    before = snapshot(run)
    with pytest.raises(DassError, match="seed 1; it was 0"):
        train(replace(config, seed=1), run, resume=True)
    with pytest.raises(DassError, match="3 epochs already"):
        train(replace(config, epochs=2), run, resume=True)
    (data / "splits/train.split1.bundle").write_text("synthetic-01.txt\n")
    with pytest.raises(DassError, match="other training videos"):
        train(config, run, resume=True)
    assert snapshot(run) == before


def test_a_full_disk_keeps_the_last_checkpoint(config, run, monkeypatch):
    class FillDisk(Monitor):
        def finished_step(self):
            monkeypatch.setattr(os, "fsync", fail)

    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = (run / "checkpoint.safetensors").read_bytes()
    with pytest.raises(DassError, match=r"checkpoint\.safetensors.*No space left"):
        train(replace(config, epochs=4), run, resume=True, monitor=FillDisk())
    assert (run / "checkpoint.safetensors").read_bytes() == before
    assert not list(run.glob(".*.partial"))


def test_overwriting_keeps_the_users_files_and_waits_for_good_input(config, data, run):
    (run / "notes.md").write_text("mine")
    (run / "predictions/mine.txt").write_text("mine")
    before = snapshot(run)
    for bad in ({"split": 9}, {"options": {"window": 4}}, {"background": ["nothing"]}):
        with pytest.raises(DassError):
            train(replace(config, **bad), run, overwrite=True)
    assert snapshot(run) == before

    (data / "splits/train.split2.bundle").write_text("synthetic-06\n")
    (data / "splits/test.split2.bundle").write_text("synthetic-01\n")
    train(replace(config, split=2), run, overwrite=True)
    assert {p.name for p in (run / "predictions").iterdir()} == {"mine.txt", "synthetic-01.txt"}
    assert (run / "notes.md").read_text() == "mine"


def test_a_folder_that_is_not_a_run_is_never_used(config, data):
    before = snapshot(data)
    with pytest.raises(DassError, match="is not a run"):
        train(config, data, overwrite=True)
    assert snapshot(data) == before


def test_two_trainings_cannot_share_a_folder(config, tmp_path):
    with locked(tmp_path / "busy"), pytest.raises(DassError, match="another process"):
        train(config, tmp_path / "busy")


def test_a_loss_that_is_not_finite_names_the_video(config, data, tmp_path):
    path = data / "features/synthetic-03.npy"
    np.save(path, np.sign(np.load(path)) * 3e38)
    with pytest.raises(DassError, match=r"synthetic-03\.npy: the loss became"):
        train(replace(config, standardize=False, swap=0, class_noise=0), tmp_path / "run")


def test_a_run_predicts_without_its_data_set(config, data, tmp_path):
    for path in (data / "features").iterdir():
        features = np.load(path) * 1000 + 5000
        features[0] = 7
        np.save(path, features)
    settings = {"standardize": True, "batch_size": 2, "epochs": 30, "learning_rate": 5e-3}
    evaluation = train(replace(config, **settings), tmp_path / "run")
    truth = (data / "groundTruth/synthetic-01.txt").read_text().split()
    seen, unseen = (np.load(data / f"features/synthetic-0{n}.npy") for n in (1, 6))
    shutil.rmtree(data)
    predictor = dass.load((tmp_path / "run").rename(tmp_path / "moved"))
    assert np.mean(np.array(predictor.predict(seen)) == truth) > 0.7
    for features in (unseen, unseen.T.astype(np.float64), torch.from_numpy(unseen)):
        assert predictor.predict(features) == evaluation.predictions["synthetic-06"]
    assert len(predictor.predict(unseen[:, ::-1])) == unseen.shape[1]
    with pytest.raises(DassError, match="--data"):
        evaluate_run(tmp_path / "moved")


def test_evaluation_goes_by_class_names_and_refuses_training_videos(data, run):
    expected = evaluate_run(run).scores
    names = [line.split()[1] for line in (data / "mapping.txt").read_text().splitlines()]
    (data / "mapping.txt").write_text("".join(f"{i} {n}\n" for i, n in enumerate(names[::-1])))
    assert evaluate_run(run).scores == expected
    (data / "splits/test.split2.bundle").write_text("synthetic-02\n")
    with pytest.raises(DassError, match=r"synthetic-02\.npy: the run was trained on this video"):
        evaluate_run(run, split=2)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("checkpoint.safetensors", lambda content: content[:-9], "damaged"),
        ("run.json", lambda content: content[:-9], "damaged"),
        (
            "run.json",
            lambda c: c.replace(b'"format_version": ', b'"format_version": 9'),
            "upgrade",
        ),
        ("run.json", lambda c: c.replace(b'"channels": 10', b'"channels": 9'), "does not fit"),
    ],
)
def test_a_damaged_run_is_named(run, file, change, message):
    (run / file).write_bytes(change((run / file).read_bytes()))
    with pytest.raises(DassError, match=message) as error:
        dass.load(run)
    assert file in str(error.value)


def test_dass_learns_real_video(tmp_path):
    config = TrainConfig(str(shared("data/gtea_spatialcnn_split1")), epochs=8)
    # The commonest class alone scores below 30.
    assert train(config, tmp_path / "run").scores.acc > 50


def test_quick_epochs_are_not_each_written_but_a_stop_keeps_the_last(
    config, run, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "INTERVAL_SECONDS", 1e9)
    folder, on_disk = SegmentationFolder(tmp_path / "stopped"), []

    class Watching(StopAtStep):
        def finished_epoch(self, epoch, loss):
            on_disk.append(folder.epochs_trained())

    with pytest.raises(KeyboardInterrupt):
        train(config, folder.path, monitor=Watching(13))
    assert on_disk == [1, 1] and folder.epochs_trained() == 2
    train(config, folder.path, resume=True)
    assert_same_weights(run, folder.path)
