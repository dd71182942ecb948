import copy
import pickle

import pytest
import torch
from torch import nn

import dass_kernels as dk
from testing.compare import assert_close
from testing.hosts import convolutional as hosts


class PlainLayer(nn.Module):
    def __init__(self, dilation, channels):
        super().__init__()
        self.conv_dilated = nn.Conv1d(channels, channels, 3, padding=dilation, dilation=dilation)
        self.conv_in = nn.Conv1d(channels, channels, 1)

    def forward(self, x):
        return x + self.conv_in(self.conv_dilated(x).relu())


class PlainStage(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_in = nn.Conv1d(5, 12, 1)
        self.layers = nn.Sequential(*(PlainLayer(2**i, 12) for i in range(4)))
        self.conv_out = nn.Conv1d(12, 3, 1)

    def forward(self, x):
        return self.conv_out(self.layers(self.conv_in(x)))


@pytest.mark.parametrize(
    ("plain", "fused", "channels"),
    [
        (lambda: PlainLayer(4, 12), lambda: dk.nn.DilatedResidualLayer(4, 12, 12), 12),
        (PlainStage, lambda: dk.nn.SingleStageTCN(5, 12, 3, 4), 5),
        (
            lambda: nn.Conv1d(5, 7, 5, padding=6, dilation=3),
            lambda: dk.nn.DilatedConv1d(5, 7, 5, 3),
            5,
        ),
        (lambda: nn.Conv1d(5, 7, 1), lambda: dk.nn.Projection(5, 7, dropout=0.5), 5),
    ],
)
def test_a_module_has_the_plain_ones_keys_initial_weights_and_output(plain, fused, channels):
    modules = []
    for make in (plain, fused):
        torch.manual_seed(3)
        modules.append(make().eval())
    torch.testing.assert_close(modules[1].state_dict(), modules[0].state_dict(), rtol=0, atol=0)
    x = torch.randn(2, channels, 40)
    assert_close(modules[1](x), modules[0](x))


@pytest.mark.parametrize("spelling", ["conv_in", "conv_1x1"])
def test_a_stage_takes_ms_tcns_arguments_mask_and_keys(spelling):
    host = hosts.MaskedStage(hosts.Masked, 5, 12, 3, 4).eval()
    names = {"head": spelling, "narrow": spelling, "wide": "conv_dilated", "tail": "conv_out"}
    state = {
        ".".join(names.get(part, part) for part in key.split(".")): value
        for key, value in host.state_dict().items()
    }
    stage, keys = dk.nn.SingleStageModel(4, 12, 5, 3).eval(), list(state)
    stage.load_state_dict(state)
    assert list(state) == keys
    x, mask = torch.randn(2, 5, 40), torch.randint(2, (2, 3, 40)).float()
    assert_close(stage(x, mask), host(x, mask))
    x = torch.randn(2, 12, 40)
    assert_close(stage.layers[2](x, mask=mask), host.layers[2](x, mask))
    dual = dk.nn.DualDilatedLayer(1, 4, 12).eval()
    assert_close(dual(x, mask), dual(x) * mask[:, :1])


def test_both_spellings_of_one_key_are_an_error():
    layer = dk.nn.DilatedResidualLayer(1, 4, 4)
    with pytest.raises(RuntimeError, match="conv_1x1"):
        layer.load_state_dict(layer.state_dict() | {"conv_1x1.bias": torch.zeros(4)})


def test_a_stage_is_one_autograd_node_and_heeds_each_layers_own_dropout():
    layers = dk.nn.SingleStageTCN(5, 12, 3, 4, dropout=0.0).layers
    x = torch.randn(1, 12, 30)
    assert len(layers(x).grad_fn.next_functions) == 1 + 4 * 4
    layers[2].dropout.p = 1.0
    assert_close(layers(x), layers[3](layers[1](layers[0](x))))


def test_sparse_sampling_leaves_out_the_first_layers():
    stage = dk.nn.SingleStageTCN(5, 12, 3, 10, first_dilation=4)
    assert [layer.conv_dilated.dilation[0] for layer in stage.layers] == [
        2**i for i in range(2, 10)
    ]
    with pytest.raises(ValueError, match="first_dilation"):
        dk.nn.SingleStageTCN(5, 12, 3, 10, first_dilation=3)


def test_copies_compute_the_same():
    # DataParallel moves its module to a GPU if there is one, so all must start there.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stage = dk.nn.SingleStageTCN(5, 12, 3, 4).to(device).eval()
    x = torch.randn(1, 5, 30, device=device)
    for other in (copy.deepcopy(stage), pickle.loads(pickle.dumps(stage)), nn.DataParallel(stage)):
        assert_close(other(x), stage(x))


@pytest.mark.parametrize("kernel_size", [1, 3])
def test_a_joined_stack_gives_its_gradients_flat(target, kernel_size):
    stack = dk.nn.SingleStageTCN(4, 8, 4, 3, kernel_size=kernel_size).layers.to(target.device)
    x = torch.randn(2, 8, 70, device=target.device)
    results = []
    for leaves in (list(stack.parameters()), None):
        if leaves is None:
            flat = torch.nn.utils.parameters_to_vector(stack.parameters())
            leaves = [flat.detach().requires_grad_()]
            stack.flat_parameters = leaves[0]
        torch.manual_seed(0)
        grads = torch.autograd.grad(stack(x), leaves, x)
        results.append(torch.cat([grad.flatten() for grad in grads]))
    assert torch.equal(*results)


def published_keys(inner, head):
    """A two-layer stage's keys, in their order."""
    layers = [f"layers.{i}.{name}" for i in range(2) for name in ("conv_dilated", inner)]
    return [f"{name}.{part}" for name in (inner, *layers, head) for part in ("weight", "bias")]


STAGES = [
    ({}, "conv_1x1", "conv_out"),
    ({"causal_conv": True}, "conv_1x1", "conv_out_classes"),
    ({"causal_conv": False}, "conv_1x1", "conv_out_classes"),
    ({"causal_conv": True, "names": "asrf"}, "conv_in", "conv_out"),
]


@pytest.mark.parametrize(("options", "inner", "head"), STAGES)
def test_a_stage_saves_its_code_bases_keys_and_loads_those_of_all(options, inner, head):
    model = nn.ModuleDict({"stage1": dk.nn.SingleStageModel(2, 8, 5, 3, **options)})
    keys = [f"stage1.{key}" for key in published_keys(inner, head)]
    for _, *theirs in STAGES:
        values = [torch.randn_like(parameter) for parameter in model.parameters()]
        pairs = zip(published_keys(*theirs), values, strict=True)
        model.load_state_dict({f"stage1.{key}": value for key, value in pairs})
        assert list(model.state_dict()) == list(dict(model.named_parameters())) == keys
        assert all(map(torch.equal, model.parameters(), values))


def test_a_child_is_read_and_replaced_under_any_of_its_names():
    stage = dk.nn.SingleStageModel(2, 8, 5, 3, causal_conv=True)
    assert stage.conv_in is stage.conv_1x1 is stage.get_submodule("conv_in")
    stage.conv_out = nn.Conv1d(8, 7, 1)
    assert list(stage.state_dict()) == published_keys("conv_1x1", "conv_out_classes")
    assert stage(torch.randn(1, 5, 9)).shape == (1, 7, 9)
    assert not hasattr(stage.layers[0], "conv_out")


def test_a_layer_takes_ms_tcns_names_when_asked():
    layer = dk.nn.DilatedResidualLayer(1, 4, 4, names="mstcn")
    assert list(layer.state_dict())[2:] == ["conv_1x1.weight", "conv_1x1.bias"]
    with pytest.raises(ValueError, match="asrf, mstcn, tecno"):
        dk.nn.DilatedResidualLayer(1, 4, 4, names="ms-tcn")


@pytest.mark.parametrize("name", ["DilatedResidualLayer", "DilatedStack", "SingleStageModel"])
def test_a_pickle_from_version_0_5_finds_its_class(name):
    assert pickle.loads(f"cdass_kernels.nn.dilated_stack\n{name}\n.".encode()) is getattr(
        dk.nn, name
    )
