"""The references, against the formulas written out another way."""

import pytest
import torch
import torch.nn.functional as F

import dass_kernels as dk
from testing import tensors
from testing.compare import assert_all_close, assert_close, outputs_and_gradients


@pytest.mark.parametrize(("frames", "window"), [(1, 1), (3, 151), (106, 151), (300, 21)])
@pytest.mark.parametrize("scale", [None, "mean", 0.002])
def test_ltam_is_the_unfolded_sum(frames, window, scale):
    x = tensors.smooth(2, 5, frames).double()
    factor = {None: 1 / (64 * window), "mean": 1 / (5 * frames)}.get(scale, scale)

    def unfolded(u):
        windows = F.pad(u, (window // 2, window // 2)).unfold(2, window, 1)
        weights = (factor * torch.einsum("bct,bctl->bl", u, windows)).softmax(1)
        return (u + torch.einsum("bl,bctl->bct", weights, windows)) / 2

    grad_y = torch.randn_like(x)
    assert_all_close(
        outputs_and_gradients(lambda u: dk.ltam(u, window, scale=scale), [x], grad_y),
        outputs_and_gradients(unfolded, [x], grad_y),
    )


@pytest.mark.parametrize(("causal", "offsets"), [(False, [-3, 0, 3]), (True, [-6, -3, 0])])
def test_each_tap_reads_the_frame_it_should(causal, offsets):
    x, weight = torch.randn(1, 2, 11).double(), torch.randn(4, 2, 3).double()
    expected = torch.zeros(1, 4, 11).double()
    for frame in range(11):
        for tap, offset in enumerate(offsets):
            if 0 <= frame + offset < 11:
                expected[0, :, frame] += weight[:, :, tap] @ x[0, :, frame + offset]
    assert_close(dk.dilated_conv1d(x, weight, None, 3, causal=causal), expected)


def test_a_padded_video_gives_what_it_gives_alone(op):
    lengths = torch.tensor([70, 31, 0])
    x, *parameters = (tensor.double() for tensor in op.inputs(videos=3))
    y = op.call(tensors.nan_padded(x, lengths), *parameters, lengths=lengths)
    for video, length in enumerate(lengths):
        alone = op.call(x[video, None, :, :length], *parameters)
        assert_close(y[video, None], F.pad(alone, (0, 70 - length)))
