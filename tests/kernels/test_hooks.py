"""Modules whose children have hooks or were replaced, against the same modules in plain torch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import utils
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations, prune

import dass_kernels as dk
from testing.compare import assert_all_close, assert_close

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class PlainLayer(nn.Module):
    def __init__(self, dilation):
        super().__init__()
        self.conv_dilated = nn.Conv1d(8, 8, 3, padding=dilation, dilation=dilation)
        self.conv_in, self.dropout = nn.Conv1d(8, 8, 1), nn.Dropout(0)

    def forward(self, x):
        return x + self.dropout(self.conv_in(self.conv_dilated(x).relu()))


class PlainDual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_dilated_1 = nn.Conv1d(8, 8, 3, padding=1)
        self.conv_dilated_2 = nn.Conv1d(8, 8, 3, padding=4, dilation=4)
        self.conv_fusion, self.dropout = nn.Conv1d(16, 8, 1), nn.Dropout(0)

    def forward(self, x):
        both = torch.cat([self.conv_dilated_1(x), self.conv_dilated_2(x)], 1)
        return x + self.dropout(self.conv_fusion(both).relu())


def plain_stage():
    stage = nn.Sequential()
    stage.conv_in = nn.Conv1d(8, 8, 1)
    stage.layers = nn.Sequential(*(PlainLayer(2**i) for i in range(3)))
    stage.conv_out = nn.Conv1d(8, 8, 1)
    return stage


MODULES = {
    "layer": (lambda: PlainLayer(2), lambda: dk.nn.DilatedResidualLayer(2, 8, 8, dropout=0)),
    "dual": (PlainDual, lambda: dk.nn.DualDilatedLayer(1, 4, 8, dropout=0)),
    "stage": (plain_stage, lambda: dk.nn.SingleStageTCN(8, 8, 8, 3, dropout=0)),
}
CONVOLUTIONS = [
    "layer:conv_dilated",
    "layer:conv_in",
    "dual:conv_dilated_2",
    "dual:conv_fusion",
    "stage:conv_in",
    "stage:layers.1.conv_dilated",
    "stage:conv_out",
]
OTHERS = [
    "layer:dropout",
    "dual:dropout",
    "stage:layers",
    "stage:layers.1",
    "stage:layers.2.dropout",
]
WEIGHTS = {
    "spectral_norm": utils.spectral_norm,
    "weight_norm": utils.weight_norm,
    "prune": lambda child: prune.l1_unstructured(child, "weight", 0.5),
    "parametrize": parametrizations.spectral_norm,
}
HOOKS = {
    "before": lambda child: child.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "after": lambda child: child.register_forward_hook(lambda _, x, y: y.tanh()),
    "before_backward": lambda child: child.register_full_backward_pre_hook(
        lambda _, g: (2 * g[0],)
    ),
    "backward": lambda child: child.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
}


def pair(place, change):
    kind, _, path = place.partition(":")
    for make in MODULES[kind]:
        torch.manual_seed(0)
        module = make()
        change(module, path)
        yield module


def trained(module):
    """The output, gradients and parameters after three steps."""
    x = torch.randn(2, 8, 30, generator=torch.Generator().manual_seed(0)).requires_grad_()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (y := module(x)).square().mean().backward()
        optimizer.step()
    return [y, x.grad, *module.parameters(), *(p.grad for p in module.parameters())]


@pytest.mark.parametrize(
    ("place", "name"),
    [(place, name) for place in CONVOLUTIONS for name in WEIGHTS | HOOKS]
    + [(place, name) for place in OTHERS for name in HOOKS],
)
def test_a_hooked_child_trains_as_in_plain_torch(place, name):
    plain, fused = pair(place, lambda m, path: (WEIGHTS | HOOKS)[name](m.get_submodule(path)))
    assert_all_close(trained(fused), trained(plain))


@pytest.mark.parametrize("place", CONVOLUTIONS + OTHERS)
def test_a_replaced_child_trains_as_in_plain_torch_and_reads_no_padding(place):
    def replace(module, path):
        module.set_submodule(path, nn.Conv1d(16 if "fusion" in path else 8, 8, 5, padding=2))

    plain, fused = pair(place, replace)
    assert_all_close(trained(fused), trained(plain))
    x = torch.randn(1, 8, 30)
    padded = nn.functional.pad(x, (0, 5), value=torch.nan)
    assert_close(fused(padded, lengths=torch.tensor([30])), nn.functional.pad(plain(x), (0, 5)))


class PassingOn(dk.nn.DilatedStack):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


@pytest.mark.parametrize(
    "wrap", [PassingOn, lambda s: nn.Sequential(*s), lambda s: torch.compile(s, backend="eager")]
)
def test_wrapped_layers_still_get_the_mask_and_lengths(wrap):
    stage = MODULES["stage"][1]()
    x, mask, lengths = torch.randn(2, 8, 30), torch.randint(2, (2, 3, 30)), torch.tensor([30, 9])
    expected = stage(x, mask, lengths=lengths)
    stage.layers = wrap(stage.layers)
    assert_close(stage(x, mask, lengths=lengths), expected)


@pytest.mark.parametrize("kind", MODULES)
def test_a_global_hook_sees_every_child(kind):
    plain, fused = pair(kind, lambda *_: None)
    with register_module_forward_hook(lambda _, x, y: y + 0.1):
        assert_all_close(trained(fused), trained(plain))


@pytest.mark.parametrize("place", ["layer:conv_in", "dual:dropout", "stage:layers.1.conv_in"])
def test_a_hooked_module_heeds_the_mask_and_compiles(place):
    kind, _, path = place.partition(":")
    module, seen = MODULES[kind][1](), []
    x, mask, lengths = torch.randn(2, 8, 30), torch.randint(2, (2, 3, 30)), torch.tensor([30, 9])
    expected = module(x, mask, lengths=lengths)
    module.get_submodule(path).register_forward_hook(lambda _, x, y: seen.append(y))
    for run in (module, torch.compile(module, fullgraph=True, backend="eager")):
        assert_close(run(x, mask, lengths=lengths), expected)
    assert len(seen) == 2


def test_a_hooked_layer_still_drops():
    layer, x = dk.nn.DilatedResidualLayer(1, 8, 8, dropout=0.25), torch.randn(1, 8, 500)
    utils.weight_norm(layer.conv_in)
    assert 0.2 < (layer(x) == x).float().mean() < 0.3


def test_a_stage_that_would_be_one_op_runs_its_hooks(target):
    plain, fused = pair("stage:layers.1.conv_in", lambda m, p: HOOKS["after"](m.get_submodule(p)))
    x = torch.randn(1, 8, 30)
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        assert_close(fused.to(target.device)(x.to(target.device)).cpu(), plain(x))


def test_only_a_stack_of_bare_parameters_in_their_order_can_be_flat():
    stack = MODULES["stage"][1]().layers
    assert stack.can_flatten()
    with HOOKS["after"](stack[1].dropout):
        assert not stack.can_flatten()
    WEIGHTS["prune"](stack[1].conv_in)
    assert not stack.can_flatten()
    # This registers the weight again, now after the bias.
    prune.remove(stack[1].conv_in, "weight")
    assert not stack.can_flatten()


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_stream_takes_the_weights_that_a_hook_computes(name):
    stage, x = dk.nn.SingleStageTCN(8, 8, 3, 2, causal=True), torch.randn(1, 8, 30)
    for child in (stage.conv_in, stage.layers[1].conv_dilated):
        WEIGHTS[name](child)
    trained(stage)
    state = copy.deepcopy(stage.state_dict())
    streamed = dk.CausalStream([stage]).push(x[0].T)
    assert all(module.training for module in stage.modules())
    torch.testing.assert_close(stage.state_dict(), state, rtol=0, atol=0)
    assert_close(streamed, stage.eval()(x).softmax(1)[0].T)


@pytest.mark.parametrize("path", ["conv_out", "layers.1", "layers.0.dropout"])
def test_a_stream_refuses_what_it_would_skip(path):
    stage = dk.nn.SingleStageTCN(8, 8, 8, 2, causal=True)
    with HOOKS["after"](stage.get_submodule(path)), pytest.raises(ValueError, match=f"on {path};"):
        dk.CausalStream([stage])
    stage.set_submodule(path, nn.Tanh())
    with pytest.raises(ValueError, match="cannot run Tanh"):
        dk.CausalStream([stage])
