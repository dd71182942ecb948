"""A small model, and comparisons of a replayed function with the function itself."""

import torch
import torch.nn.functional as F
from torch import nn

import dass_kernels as dk

CHANNELS, CLASSES = 4, 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv1d(CHANNELS, 8, 3, padding=1), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.25)
        )
        self.head, self.boundary = nn.Conv1d(8, CLASSES, 1), nn.Conv1d(8, 1, 1)
        self.gain = 1.0

    def forward(self, x):
        return self.scaled(self.head(self.body(x)))

    def scaled(self, logits):
        return logits * self.gain

    def loss(self, x, labels):
        return cross_entropy(self(x), labels)


def cross_entropy(logits, labels):
    """torch's own sums with atomics on a GPU, so two runs of it differ."""
    return F.cross_entropy(logits, labels, reduction="none").mean()


def video(device, frames=12, channels=CHANNELS):
    x, labels = torch.randn(1, channels, frames), torch.randint(CLASSES, (1, frames))
    return x.to(device), labels.to(device)


def outcome(function, model, *args, **kwargs):
    """The result and the gradients of one seeded call."""
    torch.manual_seed(1)
    model.zero_grad()
    result = function(*args, **kwargs)
    if result.requires_grad:
        result.sum().backward()
    return result.detach(), [parameter.grad for parameter in model.parameters()]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_follows(replayed, model, *args, calls=3, **kwargs):
    """Returns the outcome, which every call must share with the function itself."""
    for _ in range(calls):
        actual = outcome(replayed, model, *args, **kwargs)
        assert_equal(actual, outcome(replayed.__wrapped__, model, *args, **kwargs))
    return actual


def assert_replays(replayed, model, *args, **kwargs):
    before = replayed.replays
    result = assert_follows(replayed, model, *args, **kwargs)
    assert replayed.refused is None and replayed.replays > before
    return result


def recorded(function, model, *args, **kwargs):
    replayed = dk.replay(function, model)
    assert_replays(replayed, model, *args, **kwargs)
    return replayed
