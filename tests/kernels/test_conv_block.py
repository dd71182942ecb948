import copy
import itertools
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dass_kernels as dk
from benchmarks import launches
from dass_kernels.gpu import first_use
from dass_kernels.reference.activation import NAMES
from testing import tensors
from testing.compare import (
    TOLERANCES,
    assert_all_close,
    assert_all_equal,
    assert_close,
    outputs_and_gradients,
)
from testing.targets import TARGETS, default_gpu_dispatch

with_a_tail = pytest.mark.parametrize(
    "target", [target for target in TARGETS if target.backend != "cuda"], ids=str, indirect=True
)
LENGTHS = torch.tensor([70, 0, 33])
# Channels, norm, activation, dropout, whether there is a residual, and post.
TAILS = [
    (24, None, "relu", "element", True, "relu"),
    (33, None, "leaky_relu", "channel", True, None),
    (7, None, None, "channel", False, None),
    (20, "batch", "relu", None, False, None),
    (66, "batch", "glu", "element", True, "elu"),
    (20, "running", "gelu", "element", True, "tanh"),
    (18, "instance", "gated_tanh", "channel", False, "silu"),
    (24, "bare instance", None, None, False, None),
    (150, "layer", "glu", "element", True, "sigmoid"),
    (70, "max", "gelu_tanh", None, False, None),
    (20, None, "relu", "element", False, "max"),
    (24, None, "gelu", None, True, "bare instance"),
    (19, None, None, "element", True, "layer"),
    (16, "layer", "tanh", "element", True, "batch"),
    (5, None, None, None, False, "running"),
]


def tail_of(case, videos=3, frames=70, **options):
    """A function without a convolution, its inputs, and a gradient for its result."""
    channels, norm, activation, dropout, added, post = case
    width = channels // 2 if activation in ("glu", "gated_tanh") else channels

    def affine(kind, size):
        has_one = kind in ("batch", "running", "instance", "layer")
        return [1 + torch.randn(size) / 4, torch.randn(size)] if has_one else [None, None]

    def part(kind, x, weight, bias):
        if kind is None or kind in NAMES:
            return kind
        if kind == "running":
            spread = torch.arange(len(weight), device=x.device).to(weight.dtype) / 8
            return dk.Norm("batch", weight, bias, spread - 1, spread + 0.5, training=False)
        return dk.Norm(kind.removeprefix("bare "), weight, bias, eps=0.01)

    def call(x, residual, *parameters, **more):
        return dk.conv_block(
            x, norm=part(norm, x, *parameters[:2]), activation=activation, training=True,
            dropout=0.25 if dropout else 0, channel_dropout=dropout == "channel",
            residual=residual, post=part(post, x, *parameters[2:]), **options | more,
        )  # fmt: skip

    torch.manual_seed(0)
    x, residual, grad_y = (0.5 + torch.randn(videos, n, frames) for n in (channels, width, width))
    return (
        call,
        [x, residual if added else None, *affine(norm, channels), *affine(post, width)],
        grad_y,
    )


@with_a_tail
@pytest.mark.parametrize("index", range(len(TAILS)))
def test_a_tail_matches_the_reference(target, index):
    torch.set_num_threads(1 + index % 3)
    padded = [index % 2 == 0] if target.emulated else [False, True]
    for has_padding, turn in itertools.product(padded, range(1 if target.emulated else 6)):
        lengths, mask = LENGTHS if has_padding else None, torch.rand(3, 1, 70) * 2
        mask = tensors.nan_padded(mask, lengths)
        options = {"lengths": lengths, "channels_last": (index + turn) % 4 < 2}
        call, inputs, grad_y = tail_of(
            TAILS[index], mask=mask if turn % 3 == index % 2 else None, **options
        )
        layouts = itertools.cycle(tensors.LAYOUTS[(index + turn) % 6 :] + tensors.LAYOUTS)
        x, residual, grad_y = (
            u if u is None else tensors.arranged(tensors.nan_padded(u, lengths), next(layouts))
            for u in (*inputs[:2], grad_y)
        )
        y = target.check(call, [x, residual, *inputs[2:]], grad_y)[0]
        assert (y.mT if options["channels_last"] else y).is_contiguous()


@with_a_tail
@pytest.mark.parametrize("case", [TAILS[6], TAILS[12]], ids=["instance", "layer"])
def test_a_normalised_video_gives_exactly_what_it_gives_alone(target, case):
    torch.set_num_threads(3)
    call, (x, residual, *parameters), grad_y = tail_of((*case[:3], None, *case[4:]), 2, 100)
    lengths = torch.tensor([100, 37])
    together = target.run(lambda *u: call(*u, lengths=lengths), [x, residual, *parameters], grad_y)
    x, residual, grad_y = (u if u is None else u[1:, :, :37] for u in (x, residual, grad_y))
    alone = target.run(call, [x, residual, *parameters], grad_y)
    assert_all_equal([u[1:] for u in together[:2]], [F.pad(u, (0, 63)) for u in alone[:2]])


@with_a_tail
@pytest.mark.parametrize("kind", ["batch", "instance", "layer", "max"])
def test_norms_of_odd_inputs(target, kind):
    """Empty batches, NaN, equal maxima, and many tiles far from zero."""
    call, inputs, grad_y = tail_of((4, kind, None, None, False, None), 2, 9)
    for part in (lambda u: u[:0], lambda u: u[:, :, :0]):
        target.check(call, [part(inputs[0]), *inputs[1:]], part(grad_y))
    inputs[0][1, 1:3] = 5 + inputs[0][1, 0].abs()
    inputs[0][0, 2, 3] = torch.nan
    target.check(call, inputs, grad_y)
    if kind == "batch":
        call, (x, *rest), grad_y = tail_of((2, kind, None, None, False, None), 1, 1100)
        # A gradient with a mean would sum the rounding of the float32 mean over all frames.
        target.check(call, [x + 30, *rest], grad_y - grad_y.mean())


@pytest.mark.parametrize(
    ("size", "dilation", "padding", "mode"),
    [
        (4, 3, "centred", "zeros"),
        (5, 2, "causal", "replicate"),
        (3, 4, (0, 8), "zeros"),
        (3, 2, (7, -3), "zeros"),
        (3, 1, (-2, 4), "zeros"),
        (2, 40, (40, 40), "zeros"),
        (9, 1, (0, 0), "zeros"),
        (3, 5, (-2, 3), "replicate"),
        (1, 1, (3, -3), "zeros"),
    ],
)
def test_padding_is_torchs_for_each_video(target, size, dilation, padding, mode):
    reach = (size - 1) * dilation
    sides = {"centred": (reach // 2, reach - reach // 2), "causal": (reach, 0)}.get(
        padding, padding
    )
    lengths, frames = [45, 0, 20], 45 + sum(sides) - reach

    def plain(x, weight, bias):
        y = x.new_zeros(3, 5, frames)
        for video in (0, 2):
            own = F.pad(x[video, :, : lengths[video]], sides, mode.replace("zeros", "constant"))
            own = F.conv1d(own, weight, bias, dilation=dilation)
            y[video, :, : own.shape[1]] = own
        return y

    def fused(*inputs):
        options = {"dilation": dilation, "padding": padding, "padding_mode": mode}
        return dk.conv_block(*inputs, **options, lengths=torch.tensor(lengths))

    x = tensors.nan_padded(torch.randn(3, 6, 45), torch.tensor(lengths))
    inputs, grad_y = [x, *tensors.convolution(5, 6, size)], 0.5 + torch.randn(3, 5, frames)
    expected = target.reference(plain, inputs, grad_y)
    assert_all_close(target.run(fused, inputs, grad_y), expected)
    assert_all_close(target.reference(fused, inputs, grad_y), expected)


MODULES = {
    "batch": lambda: nn.BatchNorm1d(6, momentum=0.3),
    "cumulative": lambda: nn.BatchNorm1d(6, eps=0.1, momentum=None, affine=False),
    "untracked": lambda: nn.BatchNorm1d(6, track_running_stats=False),
    "instance": lambda: nn.InstanceNorm1d(6),
    "tracked instance": lambda: nn.InstanceNorm1d(6, affine=True, track_running_stats=True),
    "layer": lambda: nn.LayerNorm(6, bias=False),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("padding", [0, 4])
def test_a_module_is_used_and_updated_as_if_it_were_called(name, backend, padding):
    ours = MODULES[name]()
    for parameter in ours.parameters():
        nn.init.normal_(parameter)
    theirs, lengths = copy.deepcopy(ours), torch.tensor([11, 11, 0]) if padding else None
    for step, training in enumerate([True, True, False]):
        x, grad_y = (2 + 3 * torch.randn(2, 6, 11)).requires_grad_(), torch.randn(2, 6, 11)
        theirs.train(training)
        expected = theirs(x.mT).mT if name == "layer" else theirs(x)
        padded = F.pad(x, (0, padding, 0, 0, 0, padding // 4), value=torch.nan)
        with dk.backend(backend):
            options = {("norm", "post")[step % 2]: ours.train(training), "lengths": lengths}
            y = dk.conv_block(padded, training=not training, **options)[:2, :, :11]
        results = [
            [out, *torch.autograd.grad(out, [x, *module.parameters()], grad_y), *module.buffers()]
            for out, module in ((y, ours), (expected, theirs))
        ]
        assert_all_close(*results, TOLERANCES[torch.float32])


@with_a_tail
@pytest.mark.parametrize("lengths", [[40, 7], [0, 0]])
def test_running_statistics_ignore_padding(target, lengths):
    x, module = torch.randn(2, 3, 40) * 3 + 2, nn.BatchNorm1d(3)
    ours = copy.deepcopy(module).to(target.device)
    padded = tensors.nan_padded(x, torch.tensor(lengths))
    dk.conv_block(*target.place(padded), norm=ours, lengths=torch.tensor(lengths))
    module(torch.cat([video[:, :n] for video, n in zip(x, lengths, strict=True)], 1)[None])
    assert_close(ours.running_mean, module.running_mean)
    assert_close(ours.running_var, module.running_var)


@pytest.mark.parametrize("index", [0, 3, 8, 10, 13])
@pytest.mark.parametrize("masked", [False, True])
def test_autocast_gives_the_dtypes_of_plain_pytorch(index, masked):
    call, (x, *rest), grad_y = tail_of(TAILS[index], mask=torch.ones(3, 1, 70) if masked else None)
    weight = torch.eye(x.shape[1])[:, :, None]

    def dtypes():
        block = torch.autocast("cpu", torch.bfloat16)(lambda *u: call(*u, weight=weight))
        return [u.dtype for u in outputs_and_gradients(block, [x, *rest], grad_y)]

    with dk.backend("reference"):
        expected = dtypes()
    assert dtypes() == expected


@pytest.mark.parametrize("index", [4, 10, 12, 13])
def test_a_block_saves_two_activations_beside_its_residual(index):
    call, (x, residual, *rest), _ = tail_of(TAILS[index])
    weight, saved = torch.randn(x.shape[1], x.shape[1], 3).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda u: saved.append(u), lambda u: u):
        call(x, residual, *rest, weight=weight)
    assert sum(u.shape[-1] == 70 and u is not residual for u in saved) == 2


def test_a_block_with_norm_modules_compiles_in_one_graph():
    torch.compiler.reset()
    ours = nn.ModuleList([nn.Conv1d(4, 8, 4, bias=False), nn.BatchNorm1d(8), nn.LayerNorm(4)])
    theirs = copy.deepcopy(ours)

    def block(x, parts):
        options = {"activation": "glu", "residual": x, "dropout": 0.5, "training": True}
        return dk.conv_block(x, parts[0].weight, norm=parts[1], post=parts[2], **options)

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for frames in (20, 31):
        x, results = torch.randn(2, 4, frames), []
        for function, parts in ((compiled, ours), (block, theirs)):
            torch.manual_seed(frames)
            y = function(x, parts)
            results.append([y, *torch.autograd.grad(y, parts.parameters(), x), *parts.buffers()])
        assert_all_close(*results, 1e-6)


@pytest.mark.parametrize(
    ("index", "dtype"), [(4, torch.float32), (10, torch.float16), (13, torch.bfloat16)]
)
def test_a_tail_passes_its_first_use_check(index, dtype, monkeypatch):
    monkeypatch.setattr(first_use, "_verdicts", {})
    call, inputs, _ = tail_of((6, *TAILS[index][1:]), 1, 2, lengths=torch.tensor([2]))
    with default_gpu_dispatch(checked=True) as device:
        call(*(u if u is None else u.to(device, dtype).requires_grad_() for u in inputs))
    assert [(key[0], key[1].op, fault) for key, fault in first_use._verdicts.items()] == [
        ("triton", "conv_block", None)
    ]


_NORM_LAUNCHES = {"_tile_moments": 1, "_add_tiles": 2, "norm_grad": 1}


@pytest.mark.parametrize(
    ("options", "triton", "torchs"),
    [
        ({"activation": "gelu", "post": "relu"}, {"_tail": 2}, {}),
        ({"norm": nn.LayerNorm(64)}, {"_tail": 2, "_add_tiles": 1, "norm_grad": 1}, {}),
        ({"norm": nn.BatchNorm1d(64)}, {"_tail": 2, **_NORM_LAUNCHES}, {"add_": 1, "lerp_": 2}),
        ({"post": nn.InstanceNorm1d(64)}, {"_tail": 4, **_NORM_LAUNCHES}, {}),
    ],
    ids=["activations", "layer", "batch", "instance"],
)
def test_the_launches_of_a_block_on_a_gpu(options, triton, torchs):
    leaves = [torch.zeros(1, 64, 8), *tensors.convolution(64, 64, 4), torch.zeros(1, 64, 8)]

    def passes():
        x, weight, bias, residual = (leaf.detach().requires_grad_() for leaf in leaves)
        more = {"padding": "causal", "dropout": 0.5, "training": True, "residual": residual}
        y = dk.conv_block(x, weight, bias, **more, **options)
        torch.autograd.grad(y, [x, weight, bias, residual], y.detach())

    counts = launches.Counts(passes)
    assert counts.triton == triton
    assert counts.torch == Counter(torchs) + Counter({"randint": 1})
    assert counts.native_calls == {"convolution": 2} and counts.cuda <= 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "same"}, "padding must be"),
        ({"padding": (1, 2.0)}, "padding must be"),
        ({"padding": (0, -8)}, "too few"),
        ({"padding_mode": "reflect"}, "padding_mode"),
        ({"weight": None, "padding": (1, 1)}, "needs a weight"),
        ({"activation": "mish"}, "activation must be"),
        ({"activation": "glu"}, "even number"),
        ({"post": "glu"}, "activation must be"),
        ({"residual": torch.zeros(2, 4, 9)}, r"residual must have shape \(2, 3, 9\)"),
        ({"mask": torch.ones(2, 1, 8)}, "mask must be"),
        ({"norm": "batch"}, "must be a Norm"),
        ({"norm": dk.Norm("group")}, "kind of norm"),
        ({"norm": nn.BatchNorm1d(4)}, "weight of norm must have shape"),
        ({"post": nn.LayerNorm(9)}, "must normalise 3 channels"),
        ({"post": dk.Norm("max", torch.ones(3))}, "has no weight"),
        ({"norm": dk.Norm("batch", running_mean=torch.ones(3))}, "both running_mean"),
        ({"norm": dk.Norm("layer", torch.ones(3).double())}, "float64"),
        ({"norm": nn.InstanceNorm1d(3), "padding": (0, -6)}, "more than 1 spatial element"),
        ({"norm": nn.BatchNorm1d(3), "x": torch.ones(1, 4, 1)}, "more than 1 value per channel"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dk.conv_block(**{"x": torch.ones(2, 4, 9), "weight": torch.ones(3, 4, 3)} | options)


@pytest.mark.parametrize("lengths", [None, torch.tensor([20, 9])])
def test_a_norm_may_be_shared_with_a_call_of_its_own(lengths):
    norm, x = torch.nn.BatchNorm1d(8), torch.randn(2, 8, 20, requires_grad=True)
    earlier = norm(x).square().sum()
    (expected,) = torch.autograd.grad(earlier, x, retain_graph=True)
    dk.conv_block(x, norm=norm, lengths=lengths)
    assert torch.equal(torch.autograd.grad(earlier, x)[0], expected)
