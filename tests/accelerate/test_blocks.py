"""Networks outside MS-TCN's family, which are fused block by block."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import dass_kernels as dk
from testing.compare import GOLDEN_GRADIENT, GOLDEN_OUTPUT, assert_close
from testing.hosts import convolutional as c
from testing.hosts import generic as g
from tests.accelerate.checks import assert_same, assert_same_now, calls, pair, set_rates, video


def options(**chosen):
    return lambda: g.TCN(g.OptionsBlock, depth=2, **chosen)


# The host, its number of layers, and torch's ops that may be left in it.
HOSTS = {
    "locuslab": (lambda: g.TCN(g.ChompedBlock), 3, {"linear"}),
    "daart": (lambda: g.TCN(g.LeakyBlock, depth=2), 2, {"linear"}),
    "pytorch-tcn": (options(), 2, {"linear"}),
    "centred, batch norm": (options(norm="batch", causal=False), 2, {"linear"}),
    "layer norm, GELU": (options(norm="layer", activation=nn.GELU), 2, {"linear"}),
    "gate, ELU, skips": (options(gated=True, activation=nn.ELU, skips=True), 2, {"linear", "relu"}),
    "replicated, tanh": (options(mode="replicate", activation=nn.Tanh), 2, {"linear"}),
    "reflected": (options(mode="reflect"), 2, {"linear", "pad"}),
    "C2F-TCN": (g.CoarseToFine, 6, {"pad"}),
    "ED-TCN": (g.EncoderDecoder, 4, set()),
    "gated WaveNet": (lambda: c.Stage(g.GatedLayer, depth=2), 2, set()),
    "FACT, norm": (lambda: c.Stage(c.Optional, norm=True), 3, set()),
    "FACT, groups": (lambda: c.Stage(c.Optional, groups=2), 3, set()),
    "both ways": (lambda: c.Stage(g.BothWays, depth=2), 2, set()),
}


@pytest.mark.parametrize("name", HOSTS)
def test_a_host_is_fused_and_keeps_its_results_and_statistics(name):
    make, layers, left = HOSTS[name]
    model = make()
    original, report = pair(model)
    assert (len(report.accelerated), report.refused) == (layers, {})
    ops = calls(model.eval(), video(frames=64), also=("linear", "pad"))
    assert {op for op in ops if hasattr(F, op)} <= left
    assert all(layer.fused == 1 for layer in report.calls.values())
    for frames, videos in ((150, 1), (33, 3)):
        assert_same(model, original, video(5, frames, videos))
    torch.testing.assert_close(model.state_dict(), original.state_dict())


def test_an_embedding_may_be_for_each_frame_or_each_video():
    model = options(embedding=6)()
    original, _ = pair(model)
    for embedding in (torch.randn(2, 6, 41), torch.randn(2, 6)):
        assert calls(model, video(videos=2), embedding)["conv1d"] == 0
        assert_same(model, original, video(videos=2), embedding)
    assert_same(model, original, video(videos=2), torch.randn(2, 6, 1))


def test_a_sum_may_broadcast_over_videos():
    class Placed(c.Plain):
        def forward(self, x):
            return F.gelu(self.wide(x) + self.table[:, :, : x.size(2)])

    layer = Placed(1, 8)
    layer.table = nn.Parameter(torch.randn(1, 8, 200))
    original, _ = pair(layer)
    assert calls(layer, video(8, videos=3))["conv1d"] == 0
    assert_same(layer, original, video(8, videos=3))


def test_streaming_runs_the_hosts_code():
    block = g.OptionsBlock(5, 8, 2).eval()
    original, _ = pair(block)
    for _ in range(2):
        x = video()
        assert_close(block(x, None, True)[0], original(x, None, True)[0], GOLDEN_OUTPUT)


def test_channel_dropout_drops_whole_channels_at_its_rate():
    model = nn.Sequential(nn.Conv1d(4, 256, 5), nn.Tanh(), nn.Dropout1d(0.25))
    dk.accelerate(model)
    x = video(4, videos=8)
    assert calls(model, x)["dropout1d"] == 0
    dropped = model(x) == 0
    assert torch.equal(dropped.any(2), dropped.all(2))
    assert abs(dropped.float().mean() - 0.25) < 0.04
    assert not (model.eval()(x) == 0).any()


def test_a_norms_own_mode_and_settings_are_heeded_on_each_call():
    model = g.DoubleConv(5, 8)
    original, _ = pair(model)
    for each in (model, original):
        each.conv[1].eval()
        each.conv[4].momentum, each.conv[4].eps = None, 0.1
    assert calls(copy.deepcopy(model), video())["batch_norm"] == 0
    assert_same_now(model, original, video(videos=2))
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    for each in (model, original):
        each.conv[1] = nn.GroupNorm(2, 8)
    assert_same(model, original, video())


def test_other_code_sees_the_hosts_layout():
    class Flattened(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.layer, self.b = c.dilated(8, 1), c.Plain(2, 8), c.dilated(8, 2)

        def forward(self, x):
            x = self.layer(self.a(x).tanh() * 2)
            return x, self.b(x).view(len(x), -1)

    model = Flattened()
    original, _ = pair(model)
    assert [y.stride() for y in model(video(8))] == [y.stride() for y in original(video(8))]


def pruned(convolution):
    prune.l1_unstructured(convolution, "weight", 0.5)
    prune.l1_unstructured(convolution, "bias", 0.5)


COMPUTED = {
    "weight norm": parametrizations.weight_norm,
    "weight norm by a hook": g.old_weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "spectral norm by a hook": nn.utils.spectral_norm,
    "pruning": pruned,
    "own": lambda convolution: parametrize.register_parametrization(convolution, "bias", nn.Tanh()),
}


@pytest.mark.parametrize("name", COMPUTED)
def test_a_computed_weight_trains_as_it_does_in_the_host(name):
    models, x = [], video()
    for _ in range(2):
        torch.manual_seed(0)
        models.append(c.Stage(c.Plain))
        for layer in models[-1].layers[1:]:
            COMPUTED[name](layer.wide)
    set_rates(0.0, *models)
    start = copy.deepcopy(models[0].state_dict())
    report = dk.accelerate(models[0])
    torch.testing.assert_close(models[0].state_dict(), start, rtol=0, atol=0)
    for model in models:
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            (model(x) - 1).square().mean().backward()
            optimiser.step()
    assert [layer.fused for layer in report.calls.values()] == [3] * 3
    for key, value in models[1].state_dict().items():
        assert_close(models[0].state_dict()[key], value, GOLDEN_GRADIENT)


@pytest.mark.parametrize(
    "change",
    [
        lambda convolution: parametrize.remove_parametrizations(convolution, "weight"),
        lambda convolution: convolution.register_forward_hook(lambda m, x, y: 2 * y),
        lambda convolution: parametrize.register_parametrization(convolution, "bias", nn.Tanh()),
        lambda convolution: parametrize.register_parametrization(convolution, "weight", nn.Tanh()),
    ],
)
def test_a_change_to_a_parametrised_convolution_is_heeded(change):
    blocks = []
    for _ in range(2):
        torch.manual_seed(0)
        blocks.append(g.OptionsBlock(5, 8, 2))
    dk.accelerate(blocks[0])
    for block in blocks:
        change(block.conv2)
    assert_same(*blocks, video(), None, False)


def test_torch_compile_takes_blocks_and_computed_weights_in_one_graph():
    model = options(norm="weight", activation=nn.GELU)()
    original, _ = pair(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same_now(compiled.eval(), original.eval(), video())
