import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from dass import DassError, tubes
from dass.progress import Monitor
from dass.tubes import Source, labelling
from dass.tubes.box_tables import read_box_table
from dass.tubes.boxes import tubes_of
from dass.tubes.corpus import read_corpus
from dass.video.decoding import open_video
from testing.big_runs import unpack_run
from tests.stack.conftest import snapshot
from tests.tubes.conftest import write_scenes


@pytest.mark.long
def test_from_videos_to_tubes_that_start_and_end_with_the_action(dass, resnet, tmp_path):
    data, run = write_scenes(tmp_path / "data", 10), tmp_path / "run"
    for path in (data / "boxes").iterdir():
        path.write_text(path.read_text().replace("dark", "=dark"))
    before, backbone = snapshot(data), shutil.copytree(resnet, tmp_path / "resnet")
    small = ("--backbone", backbone, "--size", 64, "--length", 2, "--steps", 250)
    result = dass("tubes", "train", data, "--out", run, *small)
    assert result.code == 0 and "Frame-mAP at IoU 0.5, on all frames" in result.out
    assert snapshot(data) == before
    shutil.rmtree(backbone)
    scores = json.loads(dass("tubes", "eval", run, "--json").out)
    assert scores.items() <= json.loads((run / "results.json").read_text()).items()
    assert scores["frame_map"] > 90
    assert (scores["video_map"]["labelled"]["0.5"], scores["video_map"]["linked"]["0.5"]) == (
        100,
        0,
    )
    assert "annotated frames" in dass("tubes", "eval", run, "--frames", "annotated", "--bank").out
    dass("tubes", "eval", run, "--split", 2).assert_error("the run was trained on this video")

    video, out = read_corpus(Source(str(data))).test[0], tmp_path / "tubes.json"
    command = ("tubes", "predict", run, video.path, "--out")
    assert dass(*command, out, "--render", tmp_path / "drawn.mp4").code == 0
    written = json.loads(out.read_text())["tubes"]
    for own, truth in zip(written, video.tubes, strict=True):
        assert own["class"] == truth.label
        assert (own["first_frame"] - 1, own["last_frame"]) == pytest.approx(
            (truth.start, truth.end), abs=1
        )
        assert own["start_seconds"] == pytest.approx((own["first_frame"] - 1) / 25)
    drawn = [frame.item() for frame in open_video(tmp_path / "drawn.mp4").frames()]
    x1, y1, _, y2 = (round(5 * value) for value in written[0]["boxes"][3])
    assert len(drawn) == 24 and np.ptp(drawn[3][(y1 + y2) // 2, x1 - 2 : x1 + 3], 1).max() > 80

    assert dass(*command, tmp_path / "tubes.csv").code == 0
    assert ",'=dark," in (tmp_path / "tubes.csv").read_text()
    again = tubes_of(read_box_table(tmp_path / "tubes.csv")[""])
    assert [(t.label, t.start + 1, t.boxes.tolist()) for t in again] == [
        (own["class"], own["first_frame"], own["boxes"]) for own in written
    ]
    dass(*command, out).assert_error("already exists")
    dass(*command, tmp_path / "a.txt").assert_error(".json or .csv")
    dass(*command, out, "--overwrite", "--render", video.path).assert_error("the input itself")
    assert dass(*command, out, "--overwrite", "--link-only", "--least-score", 0).code == 0
    assert {(t["first_frame"], t["last_frame"]) for t in json.loads(out.read_text())["tubes"]} == {
        (1, 24)
    }


class Stop(Monitor):
    steps = None

    def started(self, task, total):
        self.steps = 0 if task == "training" else None

    def advanced(self, steps):
        if self.steps is not None:
            self.steps += steps
            if self.steps == 3:
                raise KeyboardInterrupt


def test_a_stopped_run_resumes_to_the_same_weights(data, config, tmp_path):
    config = replace(config, steps=4)
    assert "found nobody" in tubes.train(data, tmp_path / "whole", config).notes[0]
    with pytest.raises(KeyboardInterrupt):
        tubes.train(data, tmp_path / "run", config, monitor=Stop())
    with pytest.raises(DassError, match="has not finished"):
        tubes.load(tmp_path / "run")
    with pytest.raises(DassError, match="cannot resume with seed 1"):
        tubes.train(data, tmp_path / "run", replace(config, seed=1), resume=True)
    tubes.train(data, tmp_path / "run", resume=True)
    weights = (tubes.load(tmp_path / name).network.state_dict() for name in ("whole", "run"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_run_knows_its_videos_by_content_and_keeps_its_fold(data, config, tmp_path):
    run, config = tmp_path / "run", replace(config, steps=1)
    (tested,) = tubes.train(data, run, config).test_videos
    trained = min({"v0", "v1", "v2"} - {tested})
    shutil.copy(data / f"videos/{trained}.mp4", data / "videos/a.mp4")
    (data / "boxes/a.csv").write_text((data / f"boxes/{tested}.csv").read_text())
    resumed = tubes.train(data, run, config, resume=True)
    assert resumed.test_videos == tubes.evaluate_run(run).test_videos == [tested]
    assert resumed.folds == "by video"
    for split in (1, 2, 3):
        names = {video.name for video in read_corpus(Source(str(data), split)).test}
        assert ("a" in names) == (trained in names)
    (data / "splits").mkdir()
    (data / "splits/train.split1.bundle").write_text(trained)
    (data / "splits/test.split1.bundle").write_text("a")
    with pytest.raises(DassError, match="the run was trained on this video"):
        tubes.evaluate_run(run)
    with pytest.raises(DassError, match="is the same recording"):
        read_corpus(Source(str(data)))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--size", 100), "multiple of 32"),
        (("--preset", "published", "--backbone", "x"), "only the light network"),
        (("--frames", "some"), "choose from all, annotated"),
        (("--split", 4), "no split 4"),
    ],
)
def test_a_bad_request_changes_nothing(dass, data, tmp_path, flags, words):
    dass("tubes", "train", data, "--out", tmp_path / "run", *flags).assert_error(words)
    assert not (tmp_path / "run").exists()


def test_a_stored_run_finds_what_it_did(tmp_path):
    expected = unpack_run(Path(__file__).parent / "stored/format_1", tmp_path / "run")
    finder = tubes.load(tmp_path / "run", "cpu")
    pictures = (np.arange(6 * 64 * 64 * 3) % 251).astype(np.uint8).reshape(6, 64, 64, 3)
    frames = finder.detect(pictures)
    np.testing.assert_allclose(np.column_stack(frames[-1])[:3], expected["boxes"], atol=1e-3)
    track = labelling.Track(
        0, *(np.array([own[0] for own in part]) for part in zip(*frames, strict=True))
    )
    probabilities = finder.labeller.probabilities(labelling.track_features(track))
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-3)
