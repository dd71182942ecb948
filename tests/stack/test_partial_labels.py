import json
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import dass_kernels as dk
from dass import DassError
from dass.data import read_split
from dass.data.synthetic import CLASSES
from dass.models.partial_loss import PartialLoss, back_cross_entropy
from dass.models.segmenter import Output
from dass.training import evaluate_run, load, train
from testing.models import SMALL_MODELS
from tests.stack.conftest import assert_same_weights

SHAPES = [(), (9,), (4, 5), (2, 3, 4)]
LABELLED = torch.tensor([True, False, True, False, False])


def example(trailing, choices):
    torch.manual_seed(0)
    logits = (3 * torch.randn(6, 5, *trailing, dtype=torch.float64)).requires_grad_()
    return logits, torch.tensor(choices)[torch.randint(len(choices), (6, *trailing))]


@pytest.mark.parametrize("trailing", SHAPES)
def test_each_place_costs_the_log_of_the_classes_that_it_may_have(trailing):
    logits, labels = example(trailing, [0, 2, 5, 6, -100])
    may_have = {0: [0], 2: [2], 5: [1, 3, 4], 6: [0, 1]}
    rows = zip(logits.softmax(1).movedim(1, -1).reshape(-1, 5), labels.flatten(), strict=True)
    costs = [-p[may_have[int(y)]].sum().log() for p, y in rows if y != -100]
    expected, sets = torch.stack(costs).mean(), torch.stack([LABELLED, torch.arange(5) > 1])
    loss = back_cross_entropy(logits, labels, sets)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits) for x in (loss, expected)))


@pytest.mark.parametrize("trailing", SHAPES)
def test_with_every_class_labelled_it_is_cross_entropy_and_skips_the_unlabelled(trailing):
    logits, labels = example(trailing, [0, 1, 2, 3, 4, 5, -100])
    loss = back_cross_entropy(logits, labels, torch.ones(5, dtype=torch.bool))
    expected = F.cross_entropy(logits, labels.masked_fill(labels == 5, -100))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits) for x in (loss, expected)))


def test_a_sure_mistake_costs_what_it_should_and_nothing_costs_nothing():
    logits = torch.tensor([[500.0, 0, 0, 0, 0]], requires_grad=True)
    loss = back_cross_entropy(logits, torch.tensor([5]), LABELLED)
    assert loss.item() == pytest.approx(500 - math.log(3))
    assert back_cross_entropy(logits, torch.tensor([-100]), LABELLED) == 0


@pytest.mark.parametrize("label", [-1, 6])
def test_an_unknown_label_is_refused(label):
    with pytest.raises(ValueError, match=f"0 to 5 or be -100, not {label}"):
        back_cross_entropy(torch.zeros(1, 5), torch.tensor([label]), LABELLED)


def test_on_full_labels_the_loss_of_videos_is_that_of_ms_tcn():
    logits, labels = example((9,), [0, 1, 2, 3, 4, -100])
    output = Output([logits, logits.flip(1)], torch.tensor([9, 4, 0, 1, 9, 7]))
    expected = dk.segmentation_loss(output.stages, labels, lengths=output.lengths)
    loss = PartialLoss(torch.ones(5, dtype=torch.bool))(output, labels)
    torch.testing.assert_close(loss, expected)


def test_naming_every_class_changes_nothing(config, run, tmp_path):
    train(replace(config, labelled=[name.upper() for name in CLASSES]), tmp_path / "all")
    assert_same_weights(run, tmp_path / "all")


def test_classes_that_nobody_labelled_become_one_and_are_never_named(dass, data, tmp_path):
    flags = ("--labelled", "pour", "--labelled", "take", "--background", "background")
    small = ("--option", "n_layers=3", "--epochs", 1, "--choose-epoch", "validation")
    result = dass("train", data, "--out", tmp_path / "run", *flags, *small)
    assert result.code == 0 and "Background classes: unlabelled" in result.out
    assert load(tmp_path / "run").classes == ["take", "pour", "unlabelled"]
    (video,) = read_split(data, 1).test
    truth = [CLASSES[n] if CLASSES[n] in flags[:4] else "unlabelled" for n in video.labels]
    assert evaluate_run(tmp_path / "run").truths == {video.name: truth}


@pytest.fixture
def table(tmp_path):
    halves = ["take,open,pour", "stir,close,put"]
    rows = [f"synthetic-0{n},{halves[n % 2]}" for n in range(1, 6)]
    (tmp_path / "labelled.csv").write_text("\n".join(["video,classes", *rows]))
    return tmp_path / "labelled.csv"


def test_a_label_outside_a_videos_own_classes_is_never_seen(config, data, table, tmp_path):
    config = replace(config, labelled=[str(table)], batch_size=2)
    train(config, tmp_path / "first")
    assert load(tmp_path / "first").classes == list(CLASSES)
    path = data / "groundTruth/synthetic-01.txt"
    assert "open" in path.read_text()
    path.write_text(path.read_text().replace("open", "background"))
    train(config, tmp_path / "second")
    assert_same_weights(tmp_path / "first", tmp_path / "second")

    table.write_text(table.read_text().replace("01,stir,", "01,"))
    with pytest.raises(DassError, match="other labelled classes"):
        train(config, tmp_path / "second", resume=True)
    assert json.loads((tmp_path / "second/run.json").read_text())["labelled"]["synthetic-01"] == [
        "stir",
        "close",
        "put",
    ]


@pytest.mark.parametrize(
    ("old", "new", "changes", "words"),
    [
        ("03,stir", "03,stirr", {}, "labelled.csv, line 4: the class 'stirr' is not in"),
        ("synthetic-02", "other", {}, "has no row with the video synthetic-02"),
        ("", "", {"model": "asrf", "options": SMALL_MODELS["asrf"]}, "loss of asrf needs every"),
        ("", "", {"choose_epoch": "test"}, "same labelled classes in every video"),
    ],
)
def test_what_cannot_be_trained_is_refused(config, table, tmp_path, old, new, changes, words):
    table.write_text(table.read_text().replace(old, new))
    with pytest.raises(DassError, match=words):
        train(replace(config, labelled=[str(table)], **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
