"""One host for each public code base whose layers were surveyed."""

import pytest
import torch
from torch import nn

import dass_kernels as dk
from testing.hosts import attending as a
from testing.hosts import convolutional as c
from tests.accelerate.checks import assert_same, assert_same_now, calls, holes, pair, video


def plain(frames, videos):
    return (video(5, frames, videos),)


def masked(frames, videos, rows=4):
    return video(5, frames, videos), holes(frames, videos, rows)


def one_row(frames, videos):
    return masked(frames, videos, 1)


def time_major(frames, videos):
    return (torch.randn(frames, videos, 5),)


def with_kernels_3_and_5():
    model = c.MSTCN()
    model.stages[1] = c.MaskedStage(c.Masked, 4, size=5)
    return model


def boundary_module():
    return nn.Sequential(nn.Conv1d(5, 256, 1), *(c.Plain(d, 256) for d in (4, 8, 16)))


# The host, its arguments, its number of fused layers, and the stack ops that a call makes.
ACCEPTED = {
    "ms-tcn": (c.MSTCN, masked, 6, 2),
    "MS-TCN2": (c.MSTCN2, plain, 7, 1),
    "asrf": (c.ASRF, plain, 9, 3),
    "BCN cascade": (lambda: c.CascadeStage(c.Cascade), masked, 3, 1),
    "BCN boundary": (boundary_module, plain, 3, 1),
    "TimestampActionSeg": (with_kernels_3_and_5, masked, 6, 2),
    "FACT": (lambda: c.TimeMajorStage(c.Optional), time_major, 3, 1),
    "FACT masked": (
        lambda: c.TimeMajorStage(c.Optional),
        lambda *sizes: (*time_major(*sizes), holes(*sizes)),
        3,
        1,
    ),
    "SVTAS": (lambda: c.MaskedStage(c.Misnamed), masked, 3, 1),
    "LTContext's MS-TCN": (lambda: c.MaskedStage(c.WholeMask), one_row, 3, 1),
    "TeCNO": (lambda: c.Stage(c.Causal), plain, 3, 1),
    "TeCNO, kernel 7": (lambda: c.Stage(c.Causal, size=7, width=24), plain, 3, 1),
    "DLC2Action": (lambda: c.SkippingStage(c.Directed), plain, 4, 2),
    "DLC2Action, past": (lambda: c.SkippingStage(c.Directed, "backward", causal=True), plain, 4, 2),
    "DLC2Action dual": (lambda: c.SkippingStage(c.DirectedDual, "forward"), plain, 4, 0),
    "DLC2Action dual, past": (
        lambda: c.SkippingStage(c.DirectedDual, "forward", causal=True),
        plain,
        4,
        0,
    ),
    "DLC2Action, future": (
        lambda: c.SkippingStage(c.Directed, "forward", causal=True),
        plain,
        4,
        2,
    ),
    "DLC2Action dual, future": (
        lambda: c.SkippingStage(c.DirectedDual, "backward", causal=True),
        plain,
        4,
        0,
    ),
    "FACT dual": (lambda: c.DualStage(skips_last=True), plain, 3, 0),
    "MuCon, leaky": (lambda: c.ListedStage(leaky=True), plain, 3, 2),
    "MuCon": (c.ListedStage, plain, 3, 2),
    "DASS": (a.DASS, plain, 7, 2),
}

REFUSED = {
    "SVTAS memory": (lambda: c.MaskedStage(c.Remembering), masked, "state"),
    "MuCon first stage": (lambda: c.DualStage(pools=True), plain, "number of frames"),
    "UVAST": (lambda: a.ASFormer(attention=a.GeluAttention), masked, "gelu"),
    "DiffAct": (lambda: c.Stage(a.Mixed, width=24), plain, "local attention"),
    "LTContext": (lambda: c.MaskedStage(a.Windowed), masked, "not over ASFormer's blocks"),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_an_accepted_host_is_fused_and_keeps_its_results(name):
    make, arguments, layers, stacks = ACCEPTED[name]
    model = make()
    original, report = pair(model)
    assert (len(report.accelerated), report.refused, report.notes) == (layers, {}, {})
    for training in (True, False):
        counts = calls(model.train(training), *arguments(150, 1))
        assert (counts["dilated_stack"], counts["conv1d"]) == (stacks, 0)
    for frames, videos in ((150, 1), (1, 1), (6, 1 if name == "DASS" else 3)):
        assert_same(model, original, *arguments(frames, videos))


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_host_is_told_why_and_runs_its_own_code(name):
    make, arguments, reason = REFUSED[name]
    model = make()
    original, report = pair(model)
    assert not report.accelerated
    assert reason in str(report)
    args, results = arguments(41, 1), []
    for each in (model, original):
        torch.manual_seed(0)
        results.append(each(*args))
    assert torch.equal(*results)


def test_a_flag_that_brings_in_a_norm_runs_the_hosts_code():
    model, args = c.CascadeStage(c.Cascade), masked(41, 2)
    original, _ = pair(model)
    assert calls(model.eval(), *args, use_bn=True)["dilated_stack"] == 0
    assert_same(model, original, *args, use_bn=True)
    torch.testing.assert_close(model.state_dict(), original.state_dict())


def test_a_direction_is_heeded_at_each_call():
    layer, x = c.Directed(2, 8, causal=True), video(8)
    original, _ = pair(layer)
    for direction in ("backward", "forward"):
        assert calls(layer, x, direction=direction)["dilated_stack"] == 1
        assert_same(layer, original, x, direction)
    with pytest.raises(ValueError, match="sideways"):
        layer(x, "sideways")


def test_a_mask_with_a_row_for_each_channel_is_multiplied_whole():
    layer = c.WholeMask(2, 8)
    original, _ = pair(layer)
    assert_same(layer, original, video(8), holes(rows=8))


def test_padding_leaks_as_it_does_in_the_host():
    model, x = c.MSTCN().eval(), video(frames=40)
    original, _ = pair(model)
    padded, mask = nn.functional.pad(x, (0, 24)), (torch.arange(64) < 40).float().expand(1, 4, 64)
    assert (model(padded, mask)[..., :40] - model(x, mask[..., :40])).abs().max() > 1e-3
    assert_same(model, original, padded, mask)
    assert_same(model, original, x, torch.ones(1, 2048, 40))


@pytest.mark.parametrize(("width", "size", "dilation"), [(24, 5, 3), (512, 3, 8), (33, 7, 2000)])
def test_real_shapes_and_permuted_inputs(width, size, dilation):
    layer, x = c.Plain(dilation, width, size), torch.randn(1, 520, width).mT
    original, _ = pair(layer)
    assert calls(layer, x)["dilated_stack"] == 1
    assert layer(x).stride() == original(x).stride()
    assert_same(layer, original, x)


@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize("form", [{}, {"cut": "unfold"}, {"attention": a.GatheredAttention}])
def test_asformer_under_either_window_mask(corrected, form):
    model = a.ASFormer(stages=3, depth=5, corrected=corrected, **form)
    original, report = pair(model)
    assert (len(report.accelerated), report.refused) == (15, {})
    counts = calls(model, *masked(41, 1))
    assert (counts["attention_residual"], counts["softmax"]) == (15, 3)
    for frames in (2, 32, 75):
        assert_same(model, original, *masked(frames, 1))
    with pytest.raises(AssertionError):
        model(*masked(41, 2))
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        model(*masked(1, 1))


def test_padding_stays_soft_beside_large_scores():
    layer = a.BlockAttention(16, 8, decodes=False)
    original, _ = pair(layer)
    assert_same(layer, original, 8 * video(16), None, holes())


def test_the_window_mask_is_read_as_it_is_now():
    layer, args = a.BlockAttention(16, 8, decodes=False), (video(16), None, holes())
    original, _ = pair(layer)
    for each in (layer, original):
        each.window.data.copy_(each.make_window(corrected=True))
    assert_same(layer, original, *args)
    dk.accelerate(layer)
    assert calls(layer, *args)["window_attention"] == 1
    assert_same(layer, original, *args)


def test_attention_that_mixes_videos_is_left_to_do_so_with_a_warning():
    model, args = a.ASFormer(corrected=True, asserts=False).eval(), masked(41, 2)
    original, report = pair(model)
    assert "mixes the videos" in str(report)
    assert calls(model, *masked(41, 1))["attention_residual"] == 6
    with pytest.warns(dk.AccelerateWarning, match="mixes the videos"):
        assert_same_now(model, original.eval(), *args)


def test_attention_that_keeps_videos_apart_is_fused_for_batches():
    model, args = a.ASFormer(cut="unfold", asserts=False), masked(41, 3)
    original, report = pair(model)
    assert not report.notes
    assert calls(model, *args)["attention_residual"] == 6
    assert_same(model, original, *args)


@pytest.mark.parametrize(
    ("make", "videos"),
    [
        (lambda: a.UnfoldedLtam(24, 151), 1),
        (lambda: a.SqueezedLtam(21), 1),
        (lambda: a.EinsumLtam(21), 2),
        (lambda: a.EinsumLtam(21, mean=True), 2),
    ],
)
def test_ltam_in_its_unfolded_forms(make, videos):
    module = make()
    original, report = pair(module)
    assert [layer.kind for layer in report.accelerated.values()] == ["LTAM"]
    for frames in (7, 300):
        x = video(24, frames, videos)
        assert calls(module, x) == {"ltam": 1}
        assert_same(module, original, x)
