import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import dass_kernels as dk
from benchmarks.dense_tan import dense_convolutions, dense_logits, stacked_pools
from dass.data.feature_files import wrap_features
from dass.moments import Config, corpus
from dass.moments.networks import Detector, Grounder
from dass.moments.text import WordEncoder
from testing.compare import assert_all_close, assert_close


def grounder(**changes):
    config = Config(**{"width": 5, "word_width": 3, "text_layers": 2} | changes)
    return Grounder(config, 4, WordEncoder(config, ["cut", "the", "tomato"])).double()


@pytest.mark.parametrize("span_features", ["pool", "conv"])
@pytest.mark.parametrize(
    ("clips", "dense", "kernel", "layers"),
    [(16, 16, 5, 8), (64, 16, 9, 4), (32, 2, 3, 3), (8, 2, 1, 1)],
)
def test_scores_and_gradients_are_those_of_the_dense_form(
    span_features, clips, dense, kernel, layers
):
    network = grounder(
        clips=clips, dense=dense, kernel=kernel, layers=layers, span_features=span_features
    )
    # Or the division by the cells would leave too little of the input to check.
    for layer in network.context.layers:
        layer.weight.data *= 2 * kernel**2
    bins, sentences = torch.randn(2, 256, 4).double(), network.text(["cut the tomato", "tomato"])
    ours, theirs = (
        network(network.candidates(bins), sentences),
        dense_logits(network, bins, sentences),
    )
    weights, leaves = torch.randn_like(ours), list(network.parameters())
    results = [
        [y, *torch.autograd.grad(y, leaves, weights, retain_graph=True)] for y in (ours, theirs)
    ]
    assert results[1][1].abs().max() > 1e-6
    assert_all_close(*results)


def test_a_masked_layer_divides_by_the_candidates_under_its_window():
    network = grounder(clips=2, kernel=3, layers=1, width=1)
    network.context.layers[0].weight.data.fill_(1)
    network.context.layers[0].bias.data.fill_(2)
    y = network.context(torch.tensor([[[1.0], [2], [4]]]).double(), network.plan)
    assert y.flatten().tolist() == pytest.approx([(1 + 2 + 4 + 2) / 3] * 3)


def test_stacked_pools_give_the_ops_spans():
    x = torch.randn(1, 3, 128)
    assert torch.equal(torch.cat(stacked_pools(x, 16), 2), dk.span_max_pool(x))


def test_the_detectors_three_compact_maps_share_the_convolutions():
    config = Config("s-2d-tan", clips=16, dense=4, width=5, kernel=3, layers=2)
    network, bins = Detector(config, 4, 3).double(), torch.randn(1, 256, 4).double()
    proposals, classes = network(bins)
    clips = network.video.clips(bins)
    cells = functional.normalize(network.video.mixed(network.video.pooled(clips)), dim=2)
    starts, ends = network.video.spans.T
    for stride, (shortest, longest) in {1: (1, 4), 2: (5, 8), 4: (9, 16)}.items():
        own = (shortest <= ends - starts) & (ends - starts <= longest)
        place = ..., starts[own] // stride, ends[own] // stride - 1
        x, mask = (torch.zeros(1, n, 16 // stride, 16 // stride).double() for n in (5, 1))
        x[place], mask[place] = cells[:, own].mT, 1
        expected = network.exit(dense_convolutions(network, x, mask)[place].mT)[..., 0]
        assert_close(proposals[:, own], expected)
    span = clips[0, starts[-2] : ends[-2]]
    assert_close(classes[0, -2], network.by_maximum(span.amax(0)) + network.by_mean(span.mean(0)))


@pytest.mark.parametrize(
    ("name", "millions"), [("charades", 52), ("activitynet", 85), ("tacos", 52)]
)
def test_presets_have_the_published_convolutions(name, millions):
    config = Config.preset(name)
    assert round(config.layers * (config.kernel * config.width) ** 2 / 1e6) == millions
    assert config.layers * (config.kernel - 1) // 2 == 16


def test_a_sentence_is_read_to_its_own_last_word_and_an_unknown_word_is_zeros():
    text = grounder().text
    together = text(["Cut the tomato?", "onion cut"])
    vectors = text.words.weight
    for row, inputs in enumerate((vectors[1:], torch.stack([0 * vectors[1], vectors[1]]))):
        assert_close(together[row], text.exit(text.lstm(inputs)[0][-1]))


def test_the_loss_scales_the_iou():
    logits, overlaps = torch.randn(4), torch.tensor([0.1, 0.4, 0.7, 0.9])
    expected = functional.binary_cross_entropy(logits.sigmoid(), torch.tensor([0, 0.25, 1, 1]))
    assert_close(grounder(clips=2).span_loss(logits, overlaps), expected)


@pytest.mark.parametrize("frames", [1, 7, 256, 1000])
def test_bins(frames, monkeypatch):
    monkeypatch.setattr(corpus, "_VALUES_AT_ONCE", 3 * 50)
    x = np.random.default_rng(0).normal(size=(frames, 3))
    unit = x / np.linalg.norm(x, axis=1, keepdims=True)
    edges = [min(round(i * frames / 256), frames - 1) for i in range(257)]
    expected = [unit[a:b].mean(0) if a < b else unit[a] for a, b in itertools.pairwise(edges)]
    np.testing.assert_allclose(
        corpus.binned(wrap_features(x).for_width(3, None)), expected, atol=1e-6
    )
