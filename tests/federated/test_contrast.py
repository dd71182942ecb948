import pytest
import torch
import torch.nn.functional as F

from dass.federated import RegionBank, pseudo_labels
from dass.federated.contrast import find_regions


def unit_vectors(*shape):
    return F.normalize(torch.randn(*shape, 6, dtype=torch.float64), dim=-1)


@pytest.mark.parametrize("trailing", [(12,), (3, 4), (2, 3, 2)])
def test_the_contrast_is_the_formula_over_each_examples_class_means(trailing):
    torch.manual_seed(0)
    embeddings = unit_vectors(5, *trailing)
    labels = torch.tensor([0, 0, 0, 1, 3, 4, -100])[torch.randint(7, (5, *trailing))]
    regions = [
        (F.normalize(own[where == c].mean(0), dim=0), c)
        for own, where in zip(embeddings, labels, strict=True)
        for c in range(4)
        if (where == c).any()
    ]
    parts = [find_regions(embeddings[part], labels[part], 4) for part in (slice(2), slice(2, 5))]
    bank = RegionBank(parts, 4)
    assert len(set(bank.counts.tolist())) > 2

    local, classes = unit_vectors(6).requires_grad_(), [0, 1, 3, 3, 0, 1]
    costs = []
    for v, y in zip(local, classes, strict=True):
        own = [(v @ r / 0.07).exp() for r, c in regions if c == y]
        others = sum((v @ r / 0.07).exp() for r, c in regions if c != y)
        costs.append(sum(-(e / (e + others)).log() for e in own) / len(own))
    expected, loss = sum(costs) / len(costs), bank.contrast(local, torch.tensor(classes))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, local) for x in (loss, expected)))


def test_each_class_with_a_region_has_an_equal_quota():
    bank = RegionBank([find_regions(unit_vectors(1, 3), torch.tensor([[0, 1, 3]]), 4)], 4)
    counts = torch.tensor([9000, 5, 700, 3000, 50, 50])
    labels = torch.tensor([0, 1, 2, 3, 4, -100]).repeat_interleave(counts)
    first, second = bank.draw(labels), bank.draw(labels)
    assert labels[first].bincount().tolist() == [4096 // 3, 5, 0, 4096 // 3]
    assert len(first.unique()) == len(first) and set(first.tolist()) != set(second.tolist())


def test_nothing_to_contrast_costs_nothing():
    bank = RegionBank([find_regions(unit_vectors(1, 3), torch.full((1, 3), -100), 4)], 4)
    assert len(bank.draw(torch.arange(4))) == 0
    assert bank.contrast(unit_vectors(0), torch.arange(0)) == 0


def test_a_pseudo_label_is_confident_and_agrees_with_what_is_known():
    cases = [  # probabilities, label, pseudo-label; only class 0 is labelled
        ([0.1, 0.81, 0.09], 3, 1),
        ([0.1, 0.79, 0.11], 3, -100),
        ([0.9, 0.05, 0.05], 3, -100),
        ([0.9, 0.05, 0.05], 0, 0),
        ([0.05, 0.9, 0.05], 0, -100),
        ([0.05, 0.9, 0.05], -100, -100),
    ]
    probabilities, labels, expected = map(torch.tensor, zip(*cases, strict=True))
    labelled = torch.tensor([True, False, False])
    assert pseudo_labels(probabilities.log().T[None], labels[None], labelled)[0].equal(expected)
