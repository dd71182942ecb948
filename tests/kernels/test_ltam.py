import pytest
import torch
from hypothesis import strategies as st

import dass_kernels as dk
from testing import strategies, tensors
from testing.compare import GOLDEN_GRADIENT, GOLDEN_OUTPUT, assert_close
from testing.shared import golden


def assert_attention_is_spread(y, x):
    """With all the weight on lag 0, a kernel that only copied its input would pass."""
    assert (y.cpu() - x).abs().max() > 0.05 * x.std()


@strategies.given_on_each_target(
    batch=strategies.batches(max_frames=2300),
    channels=strategies.widths,
    window=st.sampled_from([1, 3, 15, 17, 151, 301]),
    sharpness=st.sampled_from(["mean", 3.0, -1.0]),
)
def test_matches_the_reference(target, batch, channels, window, sharpness):
    batch.start()
    scale = "mean" if sharpness == "mean" else sharpness / (channels * batch.frames)
    target.check(
        lambda x: dk.ltam(x, window, scale=scale, lengths=batch.lengths),
        [batch.input(tensors.smooth(batch.videos, channels, batch.frames))],
        batch.grad(channels),
    )


@pytest.mark.parametrize("case", range(4))
@pytest.mark.parametrize("fused", [True, False])
def test_matches_the_golden_vectors(target, case, fused):
    arrays = golden("ltam")
    module = dk.nn.SelfLocalAttention(64, int(arrays[f"{case}/window"]))
    run = target.run if fused else target.reference
    y, grad_x = run(module, [arrays[f"{case}/input"]], arrays[f"{case}/grad_output"])
    assert_close(y, arrays[f"{case}/output"], GOLDEN_OUTPUT)
    assert_close(grad_x, arrays[f"{case}/grad_input"], GOLDEN_GRADIENT)


@pytest.mark.too_big_to_emulate
def test_scores_stay_accurate_over_100000_frames(target):
    # The scores are near 80, and the softmax turns on differences below 1.
    x = tensors.smooth(1, 8, 100_000, span=3000)
    y, _ = target.check(lambda u: dk.ltam(u, scale=1e-4), [x], torch.randn_like(x))
    assert_attention_is_spread(y, x)


def test_scores_stay_accurate_under_a_large_mean(target):
    # The scores are in the hundreds or more, and differ by less than 1 from one lag to the next.
    x = 30 + tensors.smooth(1, 16, 2000 if target.emulated else 20_000)
    y, _ = target.check(lambda u: dk.ltam(u, scale=1e-5), [x], torch.randn_like(x))
    assert_attention_is_spread(y, x)


def test_a_saturated_softmax_is_the_identity(target):
    x, grad_y = 50 * torch.randn(2, 1, 64, 600)
    y, grad_x = target.run(dk.ltam, [x], grad_y)
    assert torch.equal(y.cpu(), x)
    assert torch.equal(grad_x.cpu(), grad_y)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 150},
        {"window": -1},
        {"window": 2**20 + 1},
        {"scale": "sum"},
        {"scale": torch.nan},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        dk.ltam(torch.zeros(1, 2, 3), **options)
