import json
import math

import pytest
import torch
import torch.nn.functional as F

import dass_kernels as dk
from testing import tensors
from testing.compare import (
    GOLDEN_OUTPUT,
    assert_all_close,
    assert_close,
    outputs_and_gradients,
)
from testing.shared import golden


def unfolded(x, barrier, window, alpha):
    radius = window // 2
    values = F.pad(x, (radius, radius)).unfold(2, window, 1)
    barriers = F.pad(barrier, (radius, radius), value=20).unfold(2, window, 1)
    ahead, behind = barriers[..., radius:].cumsum(3), barriers[..., : radius + 1].flip(3).cumsum(3)
    distances = torch.cat([behind[..., 1:].flip(3), 0 * ahead[..., :1], ahead[..., 1:]], 3)
    weights = (-alpha * distances).exp()
    return (weights * values).sum(3) / (weights.sum(3) + math.exp(-10))


@pytest.mark.parametrize("frames", [1, 5, 200])
@pytest.mark.parametrize(("window", "alpha"), [(3, 1), (7, 1), (17, 2), (99, 0.2), (159, 0.3)])
def test_is_the_unfolded_sum(frames, window, alpha):
    inputs = [torch.randn(2, 3, frames).double(), torch.rand(2, 1, frames).double() ** 4]
    assert_all_close(
        *(
            outputs_and_gradients(lambda *t, f=f: f(*t, window, alpha), inputs, inputs[0])
            for f in (dk.barrier_pool, unfolded)
        )
    )


@pytest.mark.parametrize("case", range(3))
def test_matches_the_golden_vectors(case):
    arrays = golden("bcn")
    window, alpha = json.loads(arrays["config"])["lbp_cases"][case]
    pooled = dk.barrier_pool(
        arrays[f"lbp/{case}/input"], arrays[f"lbp/{case}/barrier"], window, alpha
    )
    assert_close(pooled, arrays[f"lbp/{case}/output"], GOLDEN_OUTPUT)


def test_a_padded_video_gives_what_it_gives_alone():
    x, barrier, lengths = torch.randn(2, 3, 60), torch.rand(2, 1, 60), torch.tensor([60, 11])
    padded = (tensors.nan_padded(tensor, lengths) for tensor in (x, barrier))
    alone = dk.barrier_pool(x[1:, :, :11], barrier[1:, :, :11], 99, 0.2)
    assert_close(dk.barrier_pool(*padded, 99, 0.2, lengths=lengths)[1:], F.pad(alone, (0, 49)))


def test_what_it_saves_grows_with_the_logarithm_of_the_window():
    x, barrier = torch.randn(1, 19, 2000), torch.rand(1, 1, 2000)
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        dk.barrier_pool(x.requires_grad_(), barrier.requires_grad_(), 159, 0.3)
    assert sum(saved.values()) < 24 * x.nbytes
