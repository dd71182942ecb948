"""DiffAct, LTContext and UVAST, their relatives, and attention that only looks like theirs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dass_kernels as dk
from testing.hosts import long_range as h
from tests.accelerate.checks import assert_same, assert_same_now, calls, holes, pair, video

SHARED = torch.ones(1, 1, 1)


def padded(frames, videos=1):
    """The last video is mostly padding, so that whole blocks are empty."""
    mask = holes(frames, videos, rows=1).bool()
    mask[-1, :, frames // 3 :] = False
    return mask


@pytest.mark.parametrize(
    ("make", "masks", "count"),
    [
        (lambda: h.DiffAct(depths=(2, 1), tapped=(0, 1)), lambda *_: [], 3),
        (lambda: h.LTContext(stages=1, depth=2), lambda *sizes: [padded(*sizes)], 4),
        (lambda: h.UVAST(depth=2, rate=0), lambda *sizes: [holes(*sizes)], 2),
    ],
)
def test_a_host_is_fused_and_keeps_its_results(make, masks, count):
    model = make()
    original, report = pair(model)
    assert not report.refused
    for training in (True, False):
        assert calls(model.train(training), video(), *masks(41, 1))["window_attention"] == count
    for frames, videos in ((75, 2), (24, 1)):
        args = video(5, frames, videos), *masks(frames, videos)
        assert_same_now(model.eval(), original.eval(), *args)


class Attention(nn.Module):
    """`attend` takes q, k and v as (videos, channels, frames), and a boolean (videos, frames)."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Conv1d(8, width, 1) for width in (4, 4, 6))
        self.thin, self.cache = nn.Dropout(0.3), {}

    def forward(self, x, mask):
        return self.attend(self.q(x), self.k(x), self.v(x), mask[:, 0] > 0)


def attention(attend):
    return type("Attention", (Attention,), {"attend": attend})()


def dense(rule, fill=-torch.inf, after=lambda self, weights: weights):
    def attend(self, q, k, v, mask):
        t = torch.arange(q.shape[2])
        seen = rule(t[:, None], t) & mask[:, None]
        weights = F.softmax((0.3 * q.mT @ k).masked_fill(~seen, fill), 2).nan_to_num()
        return v @ after(self, weights).mT

    return attend


def shifted_taps(self, q, k, v, mask):
    frames = q.shape[2]
    k, v, real = (F.pad(u, (6, 3)) for u in (k, v, mask[:, None]))
    cuts = [slice(3 * n, 3 * n + frames) for n in range(4)]
    scores = torch.cat([(q * k[..., cut]).sum(1, keepdim=True) for cut in cuts], 1)
    seen = torch.cat([real[..., cut] for cut in cuts], 1)
    weights = self.thin(scores.masked_fill(~seen, -1e9).softmax(1))
    return sum(weights[:, n, None] * v[..., cut] for n, cut in enumerate(cuts)) * mask[:, None]


def looped_classes(self, q, k, v, mask):
    y = torch.zeros_like(v)
    for first in range(3):
        own = slice(first, None, 3)
        weights = torch.einsum("bct,bcj->btj", q[..., own], k[..., own]).softmax(2)
        y[..., own] = torch.einsum("btj,bcj->bct", weights, v[..., own])
    return y


def cached_by_length(self, q, k, v, mask):
    frames = q.shape[2]
    if frames not in self.cache:
        t = np.arange(frames)
        self.cache[frames] = torch.tensor(abs(t[:, None] - t) <= 2)
    scores = (q.mT @ k).masked_fill(~(self.cache[frames] & mask[:, None]), -torch.inf)
    weights = scores.softmax(2)
    if weights.isnan().any():
        weights = weights.masked_fill(weights.isnan(), 0)
    return v @ weights.mT


class Joint(nn.Module):
    """One projection for all three, on (videos, frames, channels)."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 12), nn.Linear(4, 8)

    def forward(self, x, mask):
        q, k, v = self.qkv(x.mT).chunk(3, -1)
        k, v = (F.pad(u, (0, 0, 4, 0)).unfold(1, 5, 1) for u in (k, v))
        real = F.pad(mask[:, 0], (4, 0)).unfold(1, 5, 1)
        weights = ((q.unsqueeze(2) @ k).squeeze(2) + (real + 1e-6).log()).softmax(-1) * real
        return self.out((v @ weights.unsqueeze(3)).squeeze(3)).mT


def band(t, j):
    return (t - j).abs() <= 2


RELATIVES = {
    "a wide band": lambda: attention(dense(lambda t, j: (t - j).abs() <= 20)),
    "causal classes": lambda: attention(dense(lambda t, j: ((t - j) % 4 == 0) & (j <= t))),
    "classes with a far limit": lambda: attention(
        dense(lambda t, j: ((t - j) % 4 == 0) & ((t - j).abs() < 50))
    ),
    "blocks of 5": lambda: attention(dense(lambda t, j: t // 5 == j // 5)),
    "one projection and causal soft taps": Joint,
    "shifted taps": lambda: attention(shifted_taps),
    "a loop over classes": lambda: attention(looped_classes),
    "a mask kept for each length": lambda: attention(cached_by_length),
}


@pytest.mark.parametrize("name", RELATIVES)
def test_a_relative_is_fused(name):
    module = RELATIVES[name]()
    original, report = pair(module)
    assert [layer.kind for layer in report.accelerated.values()] == ["window attention"], report
    assert not getattr(module, "cache", None)
    for frames in (7, 60):
        args = video(8, frames, 2), padded(frames, 2).float()
        assert calls(module, *args)["window_attention"] == 1
        assert_same(module, original, *args)


@pytest.mark.parametrize(
    "make",
    [
        lambda: h.BlockedAttention(8, 6, (1, 7), linear=True),
        lambda: h.StridedAttention(8, 5, heads=2),
    ],
)
def test_linear_projections_heads_and_uneven_overlaps(make):
    module = make()
    original, _ = pair(module)
    args = video(8, 50, 2), video(8, 50, 2), padded(50, 2)
    assert calls(module, *args)["window_attention"] == 1
    assert not torch.equal(module(*args), module(*args))
    assert_same(module, original, *args)


class Assigning(h.DotProduct):
    """Masks in place, behind a branch that the padding of the first block always takes."""

    def forward(self, q, k, v, mask):
        scores = torch.einsum("bhnd,bhmd->bhnm", q, k) * q.shape[-1] ** -0.5
        hidden = (mask == 0)[:, None, None].expand_as(scores)
        if hidden.any():
            scores[hidden] = -torch.inf
        empty = hidden.all(-1)
        scores[empty] = 0
        weights = self.thin(scores.softmax(-1) * ~empty[..., None])
        return torch.einsum("bhnm,bhmd->bhnd", weights, v)


def test_a_branch_that_every_mask_takes_alike():
    module = h.BlockedAttention(8, 4)
    module.attention.core = Assigning(0.1)
    original, report = pair(module)
    args = video(8, 30, 2), None, padded(30, 2)
    assert calls(module, *args)["window_attention"] == 1, report
    assert_same(module, original, *args)


@pytest.mark.parametrize("has_run", [False, True])
def test_a_table_that_the_host_keeps_does_not_stop_the_fused_form(has_run):
    layer = h.TapLayer(2, 8, taps=3).eval()
    if has_run:
        layer(video(8, 15))
    original, _ = pair(layer)
    with dk.backend("reference"):
        layer(video(8, 30))
    assert calls(layer, video(8, 50))["window_attention"] == 1
    assert_same_now(layer, original, 30 * video(8, 50))


def test_the_caller_may_change_the_result_in_place():
    module, x = attention(dense(band)), video(8).requires_grad_()
    original, _ = pair(module)
    grads = [
        torch.autograd.grad(m(x, holes() >= 0).mul_(2).sum(), x)[0] for m in (module, original)
    ]
    assert calls(module, x, holes())["window_attention"] == 1
    assert torch.allclose(*grads, atol=1e-5)


def test_a_limit_beyond_the_probes_is_checked_at_each_call():
    module = attention(dense(lambda t, j: band(t, j) & (t < 4500)))
    pair(module)
    (plan,) = (plan for plan in module._dass_outcome.plans if plan.takes([video(8), holes()]))
    assert plan.takes([video(8, 4500), holes(4500)])
    assert not plan.takes([video(8, 4501), holes(4501)])


def guarded(condition, change):
    def attend(self, q, k, v, mask):
        y = dense(band)(self, q, k, v, mask)
        return change(y) if condition(q, mask) else y

    return attend


def keeps(what):
    def attend(self, q, k, v, mask):
        self.cache["kept"] = what(self, q, mask)
        return dense(band)(self, q, k, v, mask)

    return attend


def first_mask(self, q, k, v, mask):
    return dense(band)(self, q, k, v, self.cache.setdefault(q.shape[2] + 0, mask))


def widens(self, q, k, v, mask):
    reach = max(2, q.shape[2] // 5000)
    return dense(lambda t, j: (t - j).abs() <= reach)(self, q, k, v, mask)


def renormalised(self, weights):
    weights = self.thin(weights)
    return weights / (weights.sum(2, keepdim=True) + 1e-9)


NEAR_MISSES = {
    "a branch on a feature": (guarded(lambda q, m: (q > 99).any(), torch.neg), "branches"),
    "a branch on a count": (guarded(lambda q, m: m.sum() > 5000, torch.neg), "threshold"),
    "another result when empty": (guarded(lambda q, m: ~m.any(), lambda y: y + 1), "another"),
    "a clamp when full": (guarded(lambda q, m: m.all(), lambda y: y.clamp(max=99)), "branches"),
    "a side never taken": (guarded(lambda q, m: (m & ~m).any(), torch.neg), "other side"),
    "a counter": (keeps(lambda s, q, m: s.cache.get("kept", 0) + 1), "keeps state"),
    "kept queries": (keeps(lambda s, q, m: q.detach()), "keeps state"),
    "the first call's mask": (first_mask, "keeps state"),
    "a global mask": (dense(lambda t, j: band(t, j) & (SHARED > 0)), "SHARED"),
    "another window later": (dense(lambda t, j: band(t, j) & (j < 300)), "another result"),
    "a mild mask": (dense(band, fill=-50.0), "neither hard"),
    "a window with a gap": (dense(lambda t, j: band(t, j) & (j != t + 1)), "its attention"),
    "renormalised dropout": (dense(band, after=renormalised), "its attention"),
    "a window that grows": (widens, "number of frames"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_refused(name):
    attend, reason = NEAR_MISSES[name]
    _, report = pair(attention(attend))
    assert not report.accelerated and reason in report.refused[""]
