"""A kill, a full disk, a second writer or too little memory costs no finished work."""

import errno
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from dass import DassError, load
from dass.files import locked, refuse_existing, replacing, write_atomically
from dass.inference.files import predict_files
from dass.inference.predictor import Predictor
from dass.models import MultiStageTCN
from dass.training import Monitor, train
from tests.stack.conftest import snapshot


def test_two_writers_never_share_a_file(tmp_path):
    with replacing(tmp_path / "out.bin") as first:
        first.write(b"first" * 3)
        first.flush()
        write_atomically(tmp_path / "out.bin", b"second")
        assert (tmp_path / "out.bin").read_bytes() == b"second"
        first.write(b"!")
    assert snapshot(tmp_path) == {tmp_path / "out.bin": b"first" * 3 + b"!"}


def test_an_output_that_appears_meanwhile_is_kept_and_so_is_the_new_one(tmp_path):
    refuse_existing(out := tmp_path / "out.v1.csv", overwrite=False)
    out.write_text("theirs")
    with pytest.raises(DassError, match="another command wrote it first") as error:
        write_atomically(out, "ours")
    (kept,) = set(tmp_path.iterdir()) - {out}
    assert (out.read_text(), kept.read_text(), kept.suffix) == ("theirs", "ours", ".csv")
    assert str(kept) in str(error.value)


def test_what_a_killed_process_left_is_cleared(tmp_path):
    (left := tmp_path / ".checkpoint.safetensors.0a1b2c3d.partial").write_bytes(b"half")
    with locked(tmp_path):
        assert not left.exists()


@pytest.mark.parametrize(
    ("how", "from_step"), [("resume", True), ("resume", False), ("overwrite", False)]
)
def test_a_full_disk_leaves_a_finished_run_whole(config, run, monkeypatch, how, from_step):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    class FillDisk(Monitor):
        def finished_step(self):
            monkeypatch.setattr(os, "fsync", fail)

    if not from_step:
        monkeypatch.setattr(os, "fsync", fail)
    before = snapshot(run)
    with pytest.raises(DassError, match="No space left"):
        train(replace(config, epochs=4), run, monitor=FillDisk(), **{how: True})
    changed = {path.name for path in before if snapshot(run).get(path) != before[path]}
    assert changed <= ({"run.json", "events.out.tfevents.dass"} if from_step else set())


def test_results_go_once_a_resumed_run_has_a_newer_checkpoint(config, run):
    class Stop(Monitor):
        def finished_epoch(self, epoch, loss):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(replace(config, epochs=5), run, resume=True, monitor=Stop())
    assert not (run / "results.json").exists() and not list(run.glob("predictions/*"))


def test_a_killed_prediction_of_a_folder_goes_on_where_it_stopped(config, data, run, monkeypatch):
    predictor, out, seen, labels = load(run), run.parent / "out", [], Predictor.labels

    def counted(self, features, **options):
        seen.append(features.source[-6:-4])
        if seen == ["01", "02", "03", "04"]:
            raise KeyboardInterrupt
        return labels(self, features, **options)

    monkeypatch.setattr(Predictor, "labels", counted)
    with pytest.raises(KeyboardInterrupt):
        predict_files(predictor, data / "features", out)

    # Another model's predictions must not be mixed with these.
    train(replace(config, seed=1, epochs=1), run.parent / "other")
    with pytest.raises(DassError, match="already exists"):
        predict_files(load(run.parent / "other"), data / "features", out)

    changed = data / "features/synthetic-02.npy"
    np.save(changed, np.load(changed)[:, :50])
    assert len(predict_files(predictor, data / "features", out)) == 6
    assert seen[4:] == ["02", "04", "05", "06"]
    predict_files(predictor, data / "features", whole := run.parent / "whole")
    assert {p.name: text for p, text in snapshot(out).items()} == {
        p.name: text for p, text in snapshot(whole).items()
    }
    with pytest.raises(DassError, match="already exists"):
        predict_files(predictor, data / "features", out)


@pytest.mark.parametrize("room", [2, 5])
def test_a_full_disk_stops_the_prediction_of_a_folder_at_that_file(data, run, monkeypatch, room):
    def fill(_):
        if len(list(out.glob("*.txt"))) == room:
            raise OSError(errno.ENOSPC, "No space left on device")

    out = run.parent / "out"
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill)
        with pytest.raises(DassError, match=rf"0{room + 1}\.txt: .*No space left"):
            predict_files(load(run), data / "features", out)
    assert len(predict_files(load(run), data / "features", out)) == 6


@pytest.mark.parametrize(
    "allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: np.empty(2**60, np.uint8)]
)
def test_running_out_of_memory_names_the_video_and_the_remedy(
    config, data, run, monkeypatch, allocate
):
    video, forward = data / "features/synthetic-03.npy", MultiStageTCN.forward
    frames = np.load(video).shape[1]

    def hungry(self, x, lengths=None):
        return allocate() if x.shape[2] == frames else forward(self, x, lengths)

    monkeypatch.setattr(MultiStageTCN, "forward", hungry)
    with pytest.raises(
        DassError, match=rf"03\.npy: training on its {frames} frames.*--subsample 2"
    ):
        train(replace(config, swap=0, warp=0), run.parent / "new", device="cpu")
    with pytest.raises(DassError, match=r"03\.npy: predicting .* ran out of memory"):
        load(run).predict(video)
