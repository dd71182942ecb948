"""From extracted features through training to a new video's segments."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from matplotlib.image import imread

from dass import DassError, load
from dass.data import DataSet, ReadOptions
from dass.data.origins import read_origin
from dass.files import write_atomically
from dass.report.colours import class_colours
from dass.report.predictions import TimedSegment, write_segments
from dass.training import TrainConfig, evaluate_run, train
from dass.video import Extractor, VideoPredictor, decoding, extract, render, rendering
from dass.video.decoding import open_video
from testing.films import HEIGHT, WIDTH, bare_h264, numbered, numbers, write_film
from testing.models import SMALL
from tests.stack.conftest import snapshot
from tests.video.conftest import save_backbone

COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220)}


def coloured(labels):
    return [np.full((HEIGHT, WIDTH, 3), COLOURS[label], np.uint8) for label in labels]


def red_then_blue(red, blue):
    return ["red"] * red + ["blue"] * blue


@pytest.fixture(scope="module")
def trained(tmp_path_factory, extractor):
    root = tmp_path_factory.mktemp("trained")
    for number in range(5):
        # The first is as long as its features are wide.
        labels = red_then_blue(12 + 3 * number, 20 - number)
        write_film(root / f"videos/{number}.mp4", coloured(labels))
        write_atomically(root / f"data/groundTruth/{number}.txt", "\n".join(labels))
    extract(root / "videos", root / "data", extractor)
    train(TrainConfig(str(root / "data"), options=SMALL, epochs=15), root / "run")
    return root


@pytest.fixture
def root(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "root")


def rows(path):
    with path.open() as file:
        return [tuple(row[:5]) for row in csv.reader(file)][1:]


def test_a_video_gives_exactly_what_its_extracted_features_give(dass, trained, tmp_path):
    for name, source in (("video", "videos/0.mp4"), ("features", "data/features/0.npy")):
        assert (
            dass(
                "predict", trained / "run", trained / source, "--out", tmp_path / f"{name}.csv"
            ).code
            == 0
        )
    assert (tmp_path / "video.csv").read_text() == (tmp_path / "features.csv").read_text()
    assert rows(tmp_path / "video.csv") == [
        ("red", "0", "12", "0.0", "0.48"),
        ("blue", "12", "32", "0.48", "1.28"),
    ]
    made = VideoPredictor(load(trained / "run")).features(trained / "videos/3.mp4").read()
    np.testing.assert_array_equal(made, np.load(trained / "data/features/3.npy"))


def test_another_rate_is_resampled_and_answered_in_the_videos_own_frames(trained, tmp_path):
    video = write_film(tmp_path / "a.mp4", coloured(red_then_blue(40, 30)), fps=50)
    predictor = VideoPredictor(load(trained / "run"))
    assert predictor.features(video).frames == 35
    assert [s[:5] for s in predictor.segments(video)] == [
        ("red", 0, 40, 0, 0.8),
        ("blue", 40, 70, 0.8, 1.4),
    ]


def test_times_come_from_the_stamps(trained, tmp_path):
    times = [*range(0, 600, 40), *range(600, 1400, 20)]
    video = write_film(tmp_path / "a.mp4", coloured(red_then_blue(15, 40)), times=times)
    red, blue = VideoPredictor(load(trained / "run")).segments(video)
    assert (red.end_frame, red.end_seconds, blue.start_seconds) == (15, 0.6, 0.6)


def test_one_bad_video_in_a_folder_is_named_and_the_others_are_written(dass, root):
    (root / "videos/2.mp4").write_text("no video")
    (root / "videos/notes.csv").write_text("no features")
    result = dass(
        "predict", root / "run", root / "videos", "--out", root / "out", "--format", "vtt"
    )
    assert result.code == 1 and "2.mp4: not a video" in result.err
    assert sorted(path.stem for path in (root / "out").glob("*.vtt")) == list("0134")


def test_features_made_another_way_are_refused(dass, root, extractor):
    other = Extractor(str(save_backbone(root / "other", seed=1)))
    config = replace(load(root / "run").record.config, data=str(root / "data"), epochs=16)
    predict = "predict", root / "run", root / "data/features/1.npy", "--out", root / "a.csv"

    extract(root / "videos/1.mp4", root / "data", other, overwrite=True)
    dass(*predict).assert_error(
        "1.npy: its features were extracted differently from the run's", "other"
    )
    with pytest.raises(DassError, match="were extracted differently from those of"):
        train(config, root / "mixed")

    extract(root / "videos", root / "data", other, overwrite=True)
    with pytest.raises(DassError, match="extracted differently from the run's"):
        evaluate_run(root / "run", data=root / "data")
    with pytest.raises(DassError, match="other extraction settings"):
        train(config, root / "run", resume=True)

    extract(root / "videos/1.mp4", root / "data", extractor, fps=10, overwrite=True)
    dass(*predict).assert_error("has 10 frames a second", "--fps 25")
    np.save(root / "data/features/1.npy", np.ones((32, 5)))
    dass(*predict).assert_error("unlike the features that 1.dass.json describes")
    (root / "data/features/1.dass.json").write_text("[]")
    dass(*predict).assert_error("1.dass.json: damaged")
    (root / "data/features/1.dass.json").unlink()
    dass(*predict).assert_error("has no 1.dass.json")
    assert not (root / "a.csv").exists()


def test_a_backbone_may_move_but_not_change(dass, root, backbone):
    record = root / "run/run.json"
    record.write_text(
        record.read_text().replace(json.dumps(backbone), json.dumps(str(root / "gone")))
    )
    predict = "predict", root / "run", root / "videos/1.mp4", "--out", root / "a.csv"
    dass(*predict).assert_error("gone: the run's backbone is no longer there; pass --weights")
    dass(*predict, "--weights", save_backbone(root / "other", 1)).assert_error(
        "cannot be reproduced"
    )
    assert dass(*predict, "--weights", backbone).code == 0


def test_a_run_of_other_features_refuses_a_video(dass, root):
    stored = Path(__file__).parents[1] / "stack/stored_runs/format_3"
    result = dass("predict", stored, root / "videos/1.mp4", "--out", root / "a.csv")
    result.assert_error("not trained on features from dass extract")


def labels_on_features(tmp_path, extractor, text, fps=None, times=None):
    for name in "ab":
        write_film(tmp_path / f"videos/{name}.mp4", numbered(20), times=times)
        write_atomically(tmp_path / f"groundTruth/{name}.{'csv' if ',' in text else 'txt'}", text)
    extract(tmp_path / "videos", tmp_path, extractor, fps=fps)
    data = DataSet(tmp_path, ReadOptions())
    return "".join(data.classes.names[n][0] for n in data.videos["a"].labels), data.notes


def test_timed_labels_go_through_the_stamps(tmp_path, extractor):
    times = [*range(0, 100, 10), *range(100, 1100, 100)]
    text = "label,start_seconds,end_seconds\nx,0,0.05\ny,0.05,0.3\nz,0.6,1.04\n"
    labels, _ = labels_on_features(tmp_path, extractor, text, times=times)
    assert labels == "xxxxxyyyyyyybbbzzzzz"


@pytest.mark.parametrize(
    "text",
    [
        "x\n" * 7 + "y\n" * 13,
        "x\n" * 2 + "y\n" * 3,
        "label,start_frame,end_frame\nx,0,7\ny,7,20\n",
        "label,start_frame,end_frame\nx,0,2\ny,2,5\n",
        "label,start_seconds,end_seconds\nx,0,0.28\ny,0.28,0.8\n",
    ],
)
def test_labels_at_the_videos_rate_or_the_features_fit_resampled_features(
    tmp_path, extractor, text
):
    assert labels_on_features(tmp_path, extractor, text, fps=6.25) == ("xxyyy", [])


def test_a_label_too_few_is_trimmed_with_a_note_and_more_are_refused(tmp_path, extractor):
    labels, notes = labels_on_features(tmp_path, extractor, "x\n" * 19)
    assert len(labels) == 19 and "20 frames and 19 labels" in notes[0]
    with pytest.raises(DassError, match=r"\(32, 20\), but .* has 12 labels"):
        labels_on_features(tmp_path, extractor, "x\n" * 12)


def test_a_stored_record_of_features_opens():
    """Never regenerate it: add a file for each new format."""
    origin = read_origin(Path(__file__).with_name("stored") / "format_1.npy")
    assert (origin.fps, origin.video_fps, origin.extractor["size"]) == (12.5, 25, 32)
    assert origin.vector_of_each_frame().tolist() == [0, 0, 1, 1, 2]
    newer = read_origin(Path(__file__).with_name("stored") / "format_2.npy")
    assert (origin.colours, newer.colours, newer.fps) == (1, 2, 25)


def test_render_keeps_frames_and_times_and_draws_the_labels_and_a_moving_mark(tmp_path):
    times, labels = [0, 40, 80, 400, 440, 480, 520, 960], ["$a%s{}"] * 3 + ["é\n"] * 5
    video = write_film(tmp_path / "a.mp4", numbered(8), times=times)
    render(labels, video, tmp_path / "out.mp4")
    frames = list(open_video(tmp_path / "out.mp4").frames())
    pictures = [frame.item() for frame in frames]
    assert [round(1000 * frame.start) for frame in frames] == times
    assert numbers(picture[:350] for picture in pictures) == list(range(8))
    colours = {
        name: 255 * np.array(c[:3]) for name, c in class_colours(sorted(set(labels))).items()
    }
    for picture, label, time in zip(pictures, labels, times, strict=True):
        np.testing.assert_allclose(picture[372, 12], colours[label], atol=16)
        np.testing.assert_allclose(picture[-12, [150, 350]], list(colours.values()), atol=16)
        assert picture[-12].sum(1).argmax() == pytest.approx(480 * time / 1000, abs=12)


def test_render_takes_a_run_or_its_predictions_and_the_truth(dass, root):
    video, truth = root / "videos/1.mp4", root / "data/groundTruth/1.txt"
    dass("predict", root / "run", video, "--out", root / "a.csv")
    for name in ("run", "a.csv"):
        assert (
            dass("render", root / name, video, "--truth", truth, "--out", root / f"{name}.mp4").code
            == 0
        )
    films = [[f.item() for f in open_video(root / n).frames()] for n in ("run.mp4", "a.csv.mp4")]
    assert np.shape(films) == (2, 34, 360 + 4 * 24, 480, 3)
    # The encoder is lossy, and not the same each time.
    assert np.ptp(films, axis=0).mean((1, 2, 3)).max() < 0.5
    before = snapshot(root)
    dass("render", truth, video, "--out", root / "run.mp4").assert_error("already exists")
    dass("render", truth, video, "--out", video, "--overwrite").assert_error("the input itself")
    dass("render", truth, root / "videos/4.mp4", "--out", root / "b.mp4").assert_error("34 labels")
    assert snapshot(root) == before


@pytest.fixture
def drawn(monkeypatch):
    """The rows of labels that the latest render drew."""
    rows, panel = {}, rendering._Panel
    monkeypatch.setattr(rendering, "_Panel", lambda *own: rows.update(own[0]) or panel(*own))
    return rows


@pytest.mark.parametrize("ending", ["txt", "csv", "eaf", "json", "vtt"])
def test_render_finds_the_video_and_keeps_the_truths_options_from_predictions(
    dass, tmp_path, drawn, ending
):
    video = write_film(tmp_path / "Clip.mp4", numbered(10))
    segments = [TimedSegment("x;", 0, 4, 0, 0.16, 1.0), TimedSegment("y", 4, 10, 0.16, 0.4, 1.0)]
    name = f"predicted/clipDLC_resnet50_miceshuffle1_100.{ending}"
    write_segments(tmp_path / name, ending, segments, "clip", 25)
    table = "video,label,start,end\nother.mp4,z,1,2\nday/clip.mp4,x;,1,4\nday/clip.mp4,y,5,10\n"
    write_atomically(tmp_path / "data/labels/all.csv", table)
    shown = ["render", tmp_path / "predicted", video, "--out", tmp_path / "out.mp4", "--overwrite"]
    expected = ["x;"] * 4 + ["y"] * 6
    assert dass(*shown).code == 0 and drawn == {"": expected}
    assert dass(*shown, "--truth", tmp_path / "data", "--units", "frames-from-1").code == 0
    assert drawn == {"": expected, "truth: ": expected}
    shown[2] = video.rename(tmp_path / "third.mp4")
    dass(*shown).assert_error("no video called third")


def test_every_command_asks_for_the_rate_of_a_bare_stream(dass, trained, backbone, tmp_path):
    (video := tmp_path / "a.h264").write_bytes(bare_h264(numbered(30)))
    (tmp_path / "a.csv").write_text("label,start_seconds,end_seconds\nx,0.1,0.5\n")
    for command in (
        ["extract", video, "--backbone", backbone, "--out", tmp_path / "data"],
        ["predict", trained / "run", video, "--out", tmp_path / "out.csv"],
        ["render", tmp_path / "a.csv", video, "--out", tmp_path / "out.mp4"],
    ):
        refused = dass(*command)
        assert refused.code == 1 and "no frame rate; pass --fps" in refused.err
        assert dass(*command, "--fps", 60).code == 0
    origin = read_origin(tmp_path / "data/features/a.npy")
    assert (origin.video_fps, len(origin.picked)) == (60, 30)
    assert rows(tmp_path / "out.csv")[-1][2::2] == ("30", "0.5")
    assert open_video(tmp_path / "out.mp4").extent == (30, pytest.approx(0.5))


def test_score_equals_eval_on_resampled_features(dass, trained, extractor, tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    shutil.copytree(trained / "data/groundTruth", data / "groundTruth")
    extract(trained / "videos", data, extractor, fps=10)
    train(TrainConfig(str(data), options=SMALL, epochs=1), run)
    expected = json.loads(dass("eval", run, "--json").out)
    (name,) = expected["test_videos"]
    for path in (run, *(tmp_path / f"{name}.{ending}" for ending in ("txt", "csv", "eaf"))):
        if path != run:
            assert dass("predict", run, trained / f"videos/{name}.mp4", "--out", path).code == 0
        scores = json.loads(dass("score", data, path, "--json").out)
        assert all(scores[key] == expected[key] for key in ("acc", "edit", "f1"))


def test_a_video_too_long_for_global_attention_is_refused_at_once(root, tmp_path, monkeypatch):
    options = SMALL | {"attention": "global"}
    train(TrainConfig(str(root / "data"), options=options, epochs=1), tmp_path / "global")
    predictor, video = VideoPredictor(load(tmp_path / "global")), root / "videos/0.mp4"
    features = predictor.features(video)
    monkeypatch.setattr("dass.models.stages.MAX_GTAM_FRAMES", 31)
    monkeypatch.setattr(Extractor, "write", lambda *_: pytest.fail("it made the features"))
    with pytest.raises(DassError, match=r"0\.mp4: has 32 frames, and global attention takes 31"):
        predictor.segments(video)
    with pytest.raises(DassError, match="global attention takes 31"):
        predictor.predictor.segments(features)


def test_a_run_gives_a_class_one_colour_everywhere(dass, root):
    """Red comes second among the classes, and this video has nothing else."""
    video = write_film(root / "red.mp4", coloured(["red"] * 20))
    red, first = (class_colours(["blue", "red"])[name] for name in ("red", "blue"))
    dass("predict", root / "run", video, "--out", root / "a.png", "--timeline", root / "b.png")
    for name in "ab":
        pixels = imread(root / f"{name}.png")
        assert [(np.abs(pixels - c).max(2) < 0.01).any() for c in (red, first)] == [True, False]
    shutil.rmtree(root / "run/predictions")
    write_atomically(root / "run/predictions/red.txt", "red\n" * 20)
    for labels in ("run", "run/predictions", "run/predictions/red.txt"):
        dass("render", root / labels, video, "--out", root / "out.mp4", "--overwrite")
        picture = next(open_video(root / "out.mp4").frames()).item()
        np.testing.assert_allclose(picture[-12, 300], 255 * np.array(red[:3]), atol=8)


def test_a_run_renders_with_one_pass_to_predict_and_one_to_draw(dass, root, tmp_path):
    frames = decoding.VideoFile.frames
    with mock.patch.object(decoding.VideoFile, "frames", autospec=True, side_effect=frames) as read:
        assert (
            dass("render", root / "run", root / "videos/4.mp4", "--out", tmp_path / "a.mp4").code
            == 0
        )
    assert read.call_count == 2
