"""ASRF's class loss: `segmentation_loss` over frames, with similarities and class weights."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import dass_kernels as dk
from dass_kernels.gpu import first_use
from testing import tensors
from testing.compare import GOLDEN_OUTPUT, assert_all_close, assert_close, outputs_and_gradients
from testing.shared import golden
from testing.targets import TARGETS, default_gpu_dispatch

TWO = torch.tensor(2.0)


@pytest.fixture(params=[target for target in TARGETS if target.backend != "cuda"], ids=str)
def smoothing(request):
    """The targets that have the smoothing over frames."""
    with request.param.active():
        yield request.param


def smoothed(stages, features=None, **options):
    """The smoothing term alone."""
    labels = torch.full(stages.shape[1::2], -100, device=stages.device)
    if features is not None and not features.requires_grad:
        features = features.to(stages.device)
    return dk.segmentation_loss(stages, labels, over="frames", features=features, **options)


@pytest.mark.parametrize(
    ("frames", "lengths", "channels", "layout"),
    [
        (600, None, 0, None),
        (70, [70, 0, 1, 2, 33], 19, "contiguous"),
        (70, [41, 70], 300, "transposed"),
        (33, None, 70, "stepped"),
        (1, None, 3, "contiguous"),
        (0, None, 3, "contiguous"),
    ],
)
def test_it_matches_the_reference(smoothing, frames, lengths, channels, layout):
    torch.set_num_threads(3)
    videos, lengths = len(lengths or [0]), lengths and torch.tensor(lengths)
    # The gradient jumps at the cap, so the logits lie near a grid and the cap is off it.
    shape = (2, videos, 3, frames)
    stages = 1000 + 4 * torch.randint(2, shape) + torch.rand(shape) / 4
    stages = torch.stack([tensors.nan_padded(stage, lengths) for stage in stages])
    features = None
    if channels:
        features = tensors.nan_padded(
            torch.randn(videos, channels, frames) / channels**0.5, lengths
        )
        features = tensors.arranged(features, layout)
    options = {"lengths": lengths, "smoothing": 0.7, "cap": 9.0, "sigma": 0.8}
    smoothing.check(lambda z: smoothed(z, features, **options), [stages], TWO)


def test_one_frame_that_dominates_does_not_hide_the_others(smoothing):
    stages = torch.randn(1, 1, 2, 20)
    stages[..., 0, 0] = stages[..., 1, -1] = 200
    smoothing.check(lambda z: smoothed(z, cap=1e9), [stages], TWO)


def test_features_that_want_a_gradient_get_it(smoothing):
    stages, features = torch.randn(2, 2, 3, 20) / 2, torch.randn(2, 5, 20)
    features[:, :, 7] = features[:, :, 6]
    lengths = torch.tensor([20, 11])
    smoothing.check(lambda *u: smoothed(*u, lengths=lengths), [stages, features], TWO)


def test_nan_in_the_logits_or_features_reaches_the_loss(smoothing):
    for index in range(2):
        inputs = smoothing.place(torch.randn(1, 1, 3, 40), torch.randn(1, 3, 40))
        inputs[index][..., 1, 30] = torch.nan
        assert smoothed(*inputs).isnan()


@pytest.mark.parametrize("case", ["", "short/", "padded/"])
def test_it_gives_asrfs_golden_losses(smoothing, case):
    arrays = golden("asrf")
    names = ("output_cls_stages", "labels", "input")
    stages, labels, x, weights = smoothing.place(
        *(arrays[case + name] for name in names), arrays["class_weight"]
    )
    lengths = arrays[f"{case}mask"].sum((1, 2))
    loss = dk.segmentation_loss(
        stages, labels, lengths=lengths, class_weights=weights, pooled=True,
        smoothing=1.0, over="frames", features=x,
    )  # fmt: skip
    expected = arrays[f"{case}loss_gstmse"].sum()
    assert_close(loss, arrays[f"{case}loss_ce"].sum() + expected, GOLDEN_OUTPUT)
    assert_close(smoothed(stages, x, lengths=lengths, smoothing=1.0), expected, GOLDEN_OUTPUT)


def test_the_pooled_cross_entropy_is_torchs(target):
    logits, labels, weights = torch.randn(2, 5, 30) / 2, torch.randint(5, (2, 30)), torch.rand(5)
    lengths, labels[1, 9:] = torch.tensor([30, 9]), 255

    def ours(z):
        own, class_weights = target.place(labels, weights)
        return dk.segmentation_loss(
            [z], own, lengths=lengths, class_weights=class_weights, pooled=True
        )

    def plain(z):
        jumps = dk.segmentation_loss([z], torch.full_like(labels, -100), lengths=lengths)
        return jumps + F.cross_entropy(z, labels, weights.double(), ignore_index=255)

    actual = target.run(ours, [tensors.nan_padded(logits, lengths)], TWO)
    assert_all_close(actual, target.reference(plain, [logits], TWO))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_gpu_both_terms_stay_fused(dtype, monkeypatch):
    monkeypatch.setattr(first_use, "_verdicts", {})
    with default_gpu_dispatch(checked=True) as device, warnings.catch_warnings(action="error"):
        stages = torch.randn(1, 1, 2, 9, device=device, dtype=dtype, requires_grad=True)
        assert smoothed(stages, torch.randn(1, 70, 9).to(dtype)).dtype == torch.float32
    checked = [(backend, variant.op) for backend, variant, *_ in first_use._verdicts]
    assert checked == [("cuda", "segmentation_loss"), ("triton", "frame_smoothing")]


def test_it_compiles_in_one_graph():
    stages, features = torch.randn(2, 1, 3, 20), torch.randn(1, 4, 20)
    compiled = torch.compile(smoothed, backend="aot_eager", fullgraph=True, dynamic=True)
    actual = outputs_and_gradients(lambda z: compiled(z, features), [stages], TWO)
    assert_all_close(actual, outputs_and_gradients(lambda z: smoothed(z, features), [stages], TWO))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"over": "time"}, '"classes" or "frames"'),
        ({"features": torch.ones(1, 2, 9)}, 'need over="frames"'),
        ({"over": "frames", "features": torch.ones(1, 9, 2)}, r"shape \(1, channels, 9\)"),
        ({"over": "frames", "features": torch.ones(1, 2, 9), "sigma": 0}, "sigma must be"),
        ({"class_weights": torch.ones(4)}, r"class_weights must have shape \(5,\)"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        dk.segmentation_loss([torch.ones(1, 5, 9)], torch.zeros(1, 9).long(), **options)
