"""Decoding with the training labels' order and lengths."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dass_kernels as dk
from dass.models import Output, build, import_state_dict, priors
from dass.models.priors import SegmentPriors
from dass_kernels import cpu
from testing.models import SMALL


def labelled(*runs):
    return torch.cat([torch.full((length,), label) for label, length in runs])


def fitted(videos, classes=3):
    model = SegmentPriors(classes)
    model.fit(videos)
    return model


def decoded(model, logits):
    return model.decode([logits], logits.argmax(0))


def sure_of(labels, margin=6.0):
    return margin * F.one_hot(labels, 3).T.float()


IN_ORDER = [labelled((0, 40 + n), (1, 50 - n), (2, 40), (0, 45)) for n in range(10)]


def score(model, cuts, evidence, starts, classes):
    """Of segments that begin at these pieces, from the definition."""
    bounds, order, total = [*starts, len(evidence)], [3, *classes, 3], 0.0
    for before, after in itertools.pairwise(order):
        chance = float(model.log_transitions[before, after])
        total += max(chance, -3) if before == after else chance
    for label, (start, stop) in zip(classes, itertools.pairwise(bounds), strict=True):
        distance = np.log(cuts[stop] - cuts[start]) - float(model.log_length[label])
        total += evidence[start:stop, label].sum()
        total -= (distance / float(model.log_length_spread[label])) ** 2 / 2
    return total


@pytest.mark.parametrize("window", [2, 256])
@pytest.mark.parametrize("seed", range(6))
def test_viterbi_finds_what_exhaustive_search_finds(seed, window, monkeypatch):
    monkeypatch.setattr(priors, "_MAX_PIECES_IN_A_SEGMENT", window)
    random, pieces = np.random.default_rng(seed), 6
    videos = [labelled(*zip(random.integers(3, size=6), random.integers(2, 12, 6), strict=True))]
    model, cuts = fitted(videos), np.r_[0, random.integers(1, 6, pieces).cumsum()]
    evidence = 2 * random.standard_normal((pieces, 3), np.float32)
    candidates = [
        (starts, classes)
        for count in range(pieces)
        for inner in itertools.combinations(range(1, pieces), count)
        if np.diff([*(starts := [0, *inner]), pieces]).max() <= window
        for classes in itertools.product(range(3), repeat=count + 1)
    ]
    starts, classes = max(candidates, key=lambda own: score(model, cuts, evidence, *own))
    expected = np.repeat(classes, np.diff([*starts, pieces]))
    assert model.best_classes(cuts, evidence).tolist() == expected.tolist()


def test_fitting_counts_order_and_lengths_and_skips_ignored_frames():
    model = fitted([labelled((0, 10), (-100, 500), (1, 40)), labelled((0, 10), (1, 40))])
    assert model.log_transitions.argmax(1)[[3, 0, 1]].tolist() == [0, 1, 3]
    # Each class has its own two lengths, and the geometric mean of all, which is 20.
    expected = torch.tensor([10 * 10 * 20, 40 * 40 * 20, 20**3]) ** (1 / 3)
    torch.testing.assert_close(model.log_length.exp(), expected)


def test_a_flicker_goes_and_boundaries_stay_on_their_frames():
    truth = labelled((0, 43), (1, 47), (2, 41), (0, 44))
    flickering = truth.clone()
    flickering[[5, 6, 60]] = 2
    assert torch.equal(decoded(fitted(IN_ORDER), sure_of(flickering)), truth)


@pytest.mark.parametrize(
    "runs",
    [
        [(2, 45), (1, 45), (0, 45), (2, 45)],
        [(0, 45), (1, 20_000), (2, 45)],
        [(1, 1)],
        [(2, 5)],
    ],
    ids=["another order", "a very long action", "one frame", "a short clip"],
)
def test_a_sure_network_overrules_the_priors(runs):
    truth = labelled(*runs)
    assert torch.equal(decoded(fitted(IN_ORDER), sure_of(truth)), truth)


def test_a_brief_action_survives_also_if_it_is_briefer_than_any_in_training():
    videos = [labelled((0, 200 + n), (2, 12), (1, 190), (0, 210), (1, 200)) for n in range(10)]
    model, truth = fitted(videos), labelled((1, 200), (0, 220), (2, 3), (1, 200), (0, 200))
    assert torch.equal(decoded(model, sure_of(truth, margin=3.0)), truth)
    # Priors from before the frame weights were stored decode as they did.
    state = {key: value for key, value in model.state_dict().items() if key != "frame_weights"}
    model.load_state_dict(state)
    assert 2 not in decoded(model, sure_of(truth, margin=3.0))


def test_a_video_in_parts_is_decoded_as_a_whole_one():
    logits, model = torch.randn(3, 3000).cumsum(1).sin() * 3, fitted(IN_ORDER)
    whole = decoded(model, logits)
    assert not torch.equal(whole, logits.argmax(0))
    assert torch.equal(model.decode(logits.split(129, 1), logits.argmax(0)), whole)


def test_a_model_decodes_with_priors_once_fitted_and_keeps_them():
    model, logits = build("dass", 4, 3, **SMALL), torch.randn(2, 3, 200)
    output = Output([logits], torch.tensor([200, 120]))
    assert torch.equal(model.decode(output)[0], logits[0].argmax(0))
    model.fit_loss_weights(IN_ORDER)
    opened = import_state_dict(model.state_dict(), "dass", first_stage="local")
    labels = opened.decode(output)
    assert torch.equal(labels[1, :120], decoded(fitted(IN_ORDER), logits[1, :, :120]))
    assert (labels[1, 120:] == -100).all()


def test_a_causal_model_has_none():
    assert build("dass", 4, 3, causal=True).priors is None
    with pytest.raises(ValueError, match="later frames"):
        build("dass", 4, 3, causal=True, priors=True)


@pytest.mark.parametrize("instructions", cpu.instruction_sets())
@pytest.mark.parametrize(("classes", "pieces"), [(1, 5), (2, 1), (9, 700), (37, 300)])
def test_the_compiled_viterbi_is_numpys(instructions, classes, pieces):
    random = np.random.default_rng(0)
    runs = zip(random.integers(classes, size=90), random.integers(2, 900, 90), strict=True)
    model = fitted([labelled(*runs)], classes)
    # Some lengths are past the kernel's table of logarithms.
    cuts = np.r_[0, random.integers(1, 600, pieces).cumsum()]
    evidence = 3 * random.standard_normal((pieces, classes), np.float32)
    with dk.backend("reference"):
        expected = model.best_classes(cuts, evidence)
    with cpu.instruction_set(instructions):
        assert model.best_classes(cuts, evidence).tolist() == expected.tolist()
