import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from dass import DassError
from dass.video import Extractor, Monitor, extract, flow, two_stream
from dass.video.store import Store
from dass.video.two_stream import Config
from dass.video.two_stream.classifier import fit_svm, fused
from dass.video.two_stream.clips import Clip, Sample, find_clips, stacked
from dass.video.two_stream.network import TwoStream, multi_task_loss
from dass.video.two_stream.training import ClassClips, draw_batch, held_out
from testing.films import sliding, write_film

TINY = Config.preset(
    short_side=64, crop=60, widths=(8, 8, 8, 8, 8, 16, 16), length=2, batch_size=8, steps=60,
    subtract_mean=False,
)  # fmt: skip


def write_clips(root, seeds, moves=(("down", 2), ("up", -2))):
    """Both classes show the same frames, so only motion tells them apart."""
    for name, down in moves:
        for seed in seeds:
            pictures = sliding(6, down=down, seed=seed, size=(64, 72))
            write_film(root / name / f"person{seed}_{name}.mp4", pictures)
    return root


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips"), range(4))


@pytest.fixture(scope="module")
def run(clips, tmp_path_factory):
    two_stream.train(clips, folder := tmp_path_factory.mktemp("run"), TINY, device="cpu")
    return folder


def test_the_published_preset_is_cnn_m_2048():
    with torch.device("meta"):
        network = TwoStream(Config.preset("published"), [101, 51])
        logits = network(torch.empty(4, 3, 224, 224), torch.empty(4, 20, 224, 224))
    assert [tuple(each.shape) for each in logits] == [(4, 2, 101), (4, 2, 51)]
    shapes = [tuple(p.shape) for p in network.temporal.trunk.parameters() if p.ndim > 1]
    assert shapes == [
        (96, 20, 7, 7), (256, 96, 5, 5), (512, 256, 3, 3), (512, 512, 3, 3), (512, 512, 3, 3),
        (4096, 512 * 6 * 6), (2048, 4096),
    ]  # fmt: skip
    streams = network.spatial, network.temporal
    assert [str(stream).count("LocalResponseNorm") for stream in streams] == [2, 1]
    rates = [Config.preset("published").rate_at(n) for n in (49_999, 50_000, 69_999, 70_000)]
    assert rates == pytest.approx([1e-2, 1e-3, 1e-3, 1e-4])


def test_flow_stacking_interleaves_and_each_field_loses_its_own_mean():
    fields = list(np.random.default_rng(0).normal(3, size=(3, 4, 5, 2)).astype(np.float32))
    np.testing.assert_array_equal(stacked(fields[:2], fields[2:], TINY), np.concatenate(fields, 2))
    centred = np.concatenate([field - field.mean((0, 1)) for field in fields], 2)
    np.testing.assert_allclose(stacked(fields, [], Config()), centred, atol=1e-5)


def test_trajectory_stacking_follows_each_pixel_before_the_mean_goes():
    from scipy.ndimage import map_coordinates

    # Whole quarters, as OpenCV interpolates at 32nds of a pixel.
    fields = list(np.random.default_rng(0).integers(-8, 9, (3, 6, 7, 2)).astype(np.float32) / 4)
    fields[1][:] = np.linspace(-1.5, 1.5, 7)[:, None]
    points, expected = np.indices((6, 7), float), []
    for field in fields:
        moves = [map_coordinates(field[..., n], points, order=1, mode="nearest") for n in (0, 1)]
        expected += [move - move.mean() for move in moves]
        points += moves[::-1]
    stack = stacked(fields, [], Config(stacking="trajectory"))
    np.testing.assert_allclose(stack, np.dstack(expected), atol=1e-5)


def test_ten_crops_are_the_corners_the_centre_and_their_mirrors_with_x_negated():
    grid = np.arange(24, dtype=np.float32).reshape(4, 6, 1)
    crops = Sample(grid, np.dstack([grid] * 4)).ten_crops(2)
    assert [crop.picture[0, 0, 0] for crop in crops] == [0, 4, 12, 16, 8, 1, 5, 13, 17, 9]
    assert crops[9].stack[0, 0].tolist() == [-9, 9, -9, 9]


def test_a_bidirectional_stack_has_forward_fields_after_and_backward_ones_before(tmp_path):
    still = sliding(1, size=(64, 72))[0]
    video = write_film(tmp_path / "a.mp4", [np.roll(still, x, 1) for x in (0, 1, 3, 6, 10)])
    clip = Clip(video, replace(TINY, length=4, bidirectional=True), Store())
    assert list(clip.starts) == [2]
    moves = np.median(clip.sample(2).stack, (0, 1))
    np.testing.assert_allclose(moves, [3, 0, 4, 0, -2, 0, -1, 0], atol=0.2)


def test_each_head_is_scored_on_its_own_samples():
    logits = [torch.randn(5, 2, classes, requires_grad=True) for classes in (3, 4, 2)]
    tasks, labels = torch.tensor([0, 1, 1, 0, 1]), torch.tensor([2, 3, 0, 1, 1])
    expected = sum(
        functional.cross_entropy(logits[task][tasks == task, stream], labels[tasks == task])
        for task in (0, 1)
        for stream in (0, 1)
    )
    torch.testing.assert_close(multi_task_loss(logits, tasks, labels), expected)


def test_batches_are_balanced_whatever_the_classes_sizes(clips):
    clip = Clip(clips / "up/person0_up.mp4", TINY, Store())
    classes = [ClassClips(0, label, [clip] * count) for label, count in enumerate((1, 50, 3))]
    (rgb, stacks), chosen = draw_batch(classes, TINY, 0)
    assert sorted(np.bincount([each.label for each in chosen])) == [2, 3, 3]
    assert (rgb.shape, stacks.shape) == ((8, 60, 60, 3), (8, 60, 60, 4))


@pytest.mark.parametrize("classes", [2, 4])
def test_the_svm_learns_which_stream_to_trust(classes):
    labels = list(range(classes)) * 5
    right = np.eye(classes, dtype=np.float32)[labels]
    scores = np.stack([np.roll(right, 1, 1), 0.5 * right + 0.5 / classes], 1)
    ways = fused(scores, fit_svm(scores, labels))
    assert (ways["svm"].argmax(1) == labels).all() and (ways["average"].argmax(1) != labels).all()


def test_the_svms_clips_are_whole_subjects_with_every_class(clips, tmp_path):
    aside = held_out(clips, find_clips(clips), replace(TINY, group_by=r"person\d"))
    assert len(aside) == 2 and len({path.name[:7] for path in aside}) == 1
    with pytest.raises(DassError, match="too few clips"):
        two_stream.train(write_clips(tmp_path / "few", [0]), tmp_path / "run", TINY)
    assert not (tmp_path / "run").exists()


def test_the_temporal_stream_learns_what_one_frame_cannot_show(dass, run, clips, tmp_path):
    test = write_clips(tmp_path, (10, 11), (("Down", 2), ("UP", -2)))
    accuracy = json.loads(dass("two-stream", "eval", run, test, "--json").out)["accuracy"]
    assert (
        accuracy["temporal"] == accuracy["average"] == accuracy["svm"] == 100 > accuracy["spatial"]
    )
    assert dass("two-stream", "predict", run, test / "UP/person10_UP.mp4").out.count("up") >= 3
    shutil.copy(clips / "up/person1_up.mp4", test / "UP/renamed.mp4")
    dass("two-stream", "eval", run, test).assert_error("renamed.mp4: the run was trained on this")


def test_a_clip_is_scored_on_250_crops(run, clips):
    classifier, sizes = two_stream.load(run), []
    classifier.network.register_forward_hook(lambda _, x, __: sizes.append(len(x[0])))
    classifier.predict(clips / "up/person0_up.mp4")
    assert sum(sizes) == 25 * 10


def test_two_data_sets_stop_and_resume_to_the_same_weights(clips, tmp_path):
    class Stopping(Monitor):
        def advanced(self, steps):
            if (tmp_path / "b/checkpoint.safetensors").exists():
                raise KeyboardInterrupt

    data = [clips, write_clips(tmp_path / "more", [7], (("a", 0), ("b", 1), ("c", 3)))]
    config = replace(TINY, steps=4, svm=False, stacking="trajectory")
    whole = two_stream.train(data, tmp_path / "a", config, device="cpu")
    with pytest.raises(KeyboardInterrupt):
        two_stream.train(data, tmp_path / "b", config, device="cpu", monitor=Stopping())
    with pytest.raises(DassError, match="has not finished"):
        two_stream.load(tmp_path / "b")
    with pytest.raises(DassError, match="holds a run already"):
        two_stream.train(data, tmp_path / "b", config)
    with pytest.raises(DassError, match="cannot resume with seed 1"):
        two_stream.train(data, tmp_path / "b", replace(config, seed=1), resume=True)
    two_stream.train(data, tmp_path / "b", config, device="cpu", resume=True)
    resumed = two_stream.load(tmp_path / "b", "cpu")
    torch.testing.assert_close(
        resumed.network.state_dict(), whole.network.state_dict(), rtol=0, atol=0
    )
    assert set(resumed.predict(clips / "up/person0_up.mp4", task=2).values()) <= set("abc")


def test_the_command_trains_the_small_preset(dass, clips, tmp_path):
    flags = "--steps", 2, "--batch-size", 2, "--bidirectional", "--no-svm"
    assert dass("two-stream", "train", clips, "--out", tmp_path, *flags).code == 0
    expected = Config.preset(steps=2, batch_size=2, bidirectional=True, svm=False)
    assert two_stream.load(tmp_path).record.config == expected


def test_as_an_extractor_it_changes_where_the_motion_does(run, tmp_path, monkeypatch):
    down, calls, between = sliding(10, down=2, size=(64, 72)), [], flow.Flow.between
    monkeypatch.setattr(flow.Flow, "between", lambda *a: calls.append(1) or between(*a))
    video = write_film(tmp_path / "a.mp4", down + down[-2::-1])
    (path,) = extract(video, tmp_path, Extractor("two-stream", weights=[run])).written
    features = torch.from_numpy(np.load(path).T)
    assert features.shape == (19, 32) and len(calls) == 19
    classes = two_stream.load(run, "cpu").network.temporal.heads[0](features[:, 16:]).argmax(1)
    assert classes[1:9].tolist() == [0] * 8 and classes[10:18].tolist() == [1] * 8


def test_a_stored_run_opens_whole():
    """Never regenerate it: add a folder for each new format."""
    folder = Path(__file__).with_name("stored") / "two_stream_format_1"
    classifier = two_stream.load(folder, "cpu")
    x = torch.arange(7 * 60 * 60.0).sin().view(1, 7, 60, 60)
    scores = classifier.network(100 + 100 * x[:, :3], x[:, 3:])[0].softmax(2).detach().numpy()
    expected = json.loads((folder / "expected.json").read_text())
    for way, values in fused(scores, classifier.svm[0]).items():
        np.testing.assert_allclose(values, expected[way], atol=1e-5)
