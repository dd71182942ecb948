"""A model needs only a `forward` and a spec to work everywhere."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from dass import DassError, load
from dass.models import MODELS, MultiStageTCN, Output, Segmenter, chunks
from dass.models.segmenter import Recipe
from dass.models.spec import ModelSpec
from dass.training import train

LONG = 2 * chunks.CHUNK_FRAMES + 500


class Plain(Segmenter):
    """Each frame depends on far neighbours, and on the whole video's mean."""

    def __init__(self, channels, classes, *, dilation):
        super().__init__()
        self.stage1 = nn.Conv1d(channels, classes, 3, dilation=dilation, padding=dilation)

    def forward(self, x, lengths=None):
        return Output([self.stage1(x - x.mean(2, keepdim=True))], lengths)


SPEC = ModelSpec(Plain, {"dilation": 40}, Recipe(epochs=2, learning_rate=0.01))


@pytest.fixture
def plain(monkeypatch, config):
    monkeypatch.setitem(MODELS, "plain", f"{__name__}:SPEC")
    return replace(config, model="plain", options={}, epochs=None)


def assert_runs_as_a_whole(predictor):
    x = np.random.default_rng(0).standard_normal((10, LONG), np.float32) + np.linspace(0, 3, LONG)
    x = torch.tensor(x, dtype=torch.float32)
    scale = predictor.normalization
    with torch.no_grad():
        inputs = (x - scale["mean"]) / scale["deviation"] if scale else x
        output = predictor.model(inputs[None])
    np.testing.assert_allclose(predictor.probabilities(x), output.logits[0].softmax(0), atol=1e-5)
    labels = predictor.model.decode(output)[0].tolist()
    assert predictor.predict(x) == [predictor.classes[label] for label in labels]


def test_it_trains_by_its_recipe_and_labels_a_long_video_rightly(plain, tmp_path):
    assert train(plain, tmp_path / "run", device="cpu").epoch == 2
    predictor = load(tmp_path / "run", "cpu")
    assert_runs_as_a_whole(predictor)
    assert predictor.ltam_weights(np.zeros((10, 50))) is None
    with pytest.raises(DassError, match="cannot stream"):
        predictor.stream()


def test_what_it_cannot_do_is_refused(plain, tmp_path):
    with pytest.raises(DassError, match="plain is not pretrained"):
        train(replace(plain, pretrain_epochs=1), tmp_path / "run")
    with pytest.raises(DassError, match="only dass, dass-source, mstcn have it"):
        train(replace(plain, options={"causal": True}), tmp_path / "run")


def test_a_subclass_with_its_own_forward_does_not_inherit_the_chunking(run):
    class Reversed(MultiStageTCN):
        def forward(self, x, lengths=None):
            return super().forward(x.flip(2), lengths)

    assert_runs_as_a_whole(replace(load(run, "cpu"), model=Reversed(10, 5, ["local"], 8, 3).eval()))


def test_chunks_overlap_by_the_reach_of_a_plain_convolution_too(run):
    model = MultiStageTCN(10, 5, ["dilated"], 8, 3)
    model.stages.append(Stage(5, 5, 3, dilation=100, padding=100))
    assert_runs_as_a_whole(replace(load(run, "cpu"), model=model.eval()))


class Stage(nn.Conv1d):
    def forward(self, x, lengths=None):
        return super().forward(x)
