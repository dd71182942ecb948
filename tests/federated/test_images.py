import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dass.federated.images import ImageModel
from dass.federated.images.data import ImageLoader, read_images, score_pixels
from testing.big_runs import unpack_run
from testing.shared import shared


def test_scores_come_from_one_confusion_matrix_without_the_void():
    truth = np.array([[0, 0, 0, 1], [1, 255, 255, 0]], np.uint8)
    prediction = np.array([[0, 0, 1, 1], [3, 2, 0, 0]], np.uint8)
    scores = score_pixels(truth, prediction, ["a", "b", "c", "d"])
    assert scores.iou == pytest.approx({"a": 75, "b": 100 / 3, "d": 0})
    assert (scores.accuracy, scores.mean_iou) == pytest.approx((400 / 6, (75 + 100 / 3) / 3))


def test_sites_with_one_class_each_learn_them_all(dass, images, tmp_path):
    run = tmp_path / "run"
    flags = ("--sites", 3, "--method", "fedseg", "--rounds", 12, "--batch-size", 4, "--out", run)
    assert "Mean IoU" in dass("federate", "simulate", images, *flags).out
    stored = json.loads((run / "results.json").read_text())
    assert stored["mean_iou"] > 85
    assert json.loads(dass("eval", run, "--json").out)["iou"] == stored["iou"]

    assert dass("predict", run, images / "test.npz", "--out", tmp_path / "all.npz").code == 0
    labels, test = np.load(tmp_path / "all.npz")["labels"], np.load(images / "test.npz")
    assert score_pixels(test["labels"], labels, list(stored["iou"])).iou == stored["iou"]
    Image.fromarray(test["images"][0]).save(tmp_path / "one.png")
    assert dass("predict", run, tmp_path / "one.png", "--out", tmp_path / "its.png").code == 0
    assert (np.array(Image.open(tmp_path / "its.png")) == labels[0]).all()
    again = dass("predict", run, tmp_path / "one.png", "--out", tmp_path / "its.png")
    again.assert_error("already exists")
    shutil.copy(images / "train.npz", images / "test.npz")
    dass("eval", run).assert_error("trained on these images")
    np.savez(images / "test.npz", **{k: v[3:5] for k, v in np.load(images / "train.npz").items()})
    dass("eval", run).assert_error("index 0 is a training image too")
    dass("federate", "simulate", images, *flags, "--overwrite").assert_error("a training image too")


def test_labels_and_guesses_move_with_their_pixels(images):
    own = read_images(images, "train")
    loader = ImageLoader(own, np.r_[0:3, [-100] * 253], torch.ones(3, dtype=torch.bool), 4)
    pseudo = [labels for batch in loader.in_order() for labels in batch.labels]
    for (pixels, labels, _), moved in loader.shuffled([0], pseudo):
        assert labels.equal(moved) and (labels >= 0).float().mean() > 0.7
        assert pixels.argmax(1)[labels >= 0].equal(labels[labels >= 0])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x, y: {"images": x / 255, "labels": y}, "must be uint8"),
        (lambda x, y: {"images": x, "labels": y[1:]}, "labels must be integers (24, 12, 16)"),
        (lambda x, y: {"images": x, "labels": y.clip(0, 3)}, "has the label 3"),
        (lambda x, y: {"images": x, "labels": y | 255}, "all its labels are void"),
        (lambda x, y: {"images": x, "masks": y}, "has no array 'labels'"),
    ],
)
def test_a_bad_file_is_named(dass, images, tmp_path, change, words):
    np.savez(images / "train.npz", **change(*np.load(images / "test.npz").values()))
    dass("federate", "simulate", images, "--out", tmp_path / "run").assert_error("train.npz", words)


def test_camvid_is_read():
    train = read_images(shared("data/camvid_64x48"), "train")
    assert train.pixels.shape == (367, 3, 48, 64) and len(train.occurring()) == 11


def test_a_stored_run_predicts_as_it_did(tmp_path):
    expected = unpack_run(Path(__file__).parent / "stored/images_format_1", tmp_path / "run")
    pixels = torch.arange(3 * 9 * 10).remainder(251).byte().view(1, 3, 9, 10)
    logits = ImageModel(tmp_path / "run", "cpu").network(pixels).logits
    np.testing.assert_allclose(logits.detach()[0, :, 4], expected["logits"], atol=1e-4)


def test_a_test_image_that_is_a_training_image_is_refused(dass, images, tmp_path):
    train, test = (dict(np.load(images / f"{part}.npz")) for part in ("train", "test"))
    test["images"][5] = train["images"][2]
    np.savez(images / "test.npz", **test)
    result = dass("federate", "simulate", images, "--out", tmp_path / "run")
    result.assert_error("the image at index 5 is a training image too")
