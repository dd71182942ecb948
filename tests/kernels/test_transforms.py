"""`torch.func` and `torch.jit.script` on the ops and modules."""

import pytest
import torch
from torch import func, nn

import dass_kernels as dk
from testing import tensors
from testing.compare import assert_close
from testing.ops import OPS, Op

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|performance drop)")
needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has no scripting")


def _asformer(x, *parameters, lengths):
    pairs = list(zip(parameters[::2], parameters[1::2], strict=True))
    return dk.attention_residual(x, pairs, 4, lengths=lengths)


def _loss(x, lengths):
    return dk.segmentation_loss([x], torch.ones(x.shape[::2], dtype=torch.long), lengths=lengths)


EVERY_OP = [
    *OPS,
    Op(
        "attention_residual",
        _asformer,
        lambda n: [p for k in (3, 1, 1, 1, 1, 1) for p in tensors.convolution(n, n, k)],
    ),
    Op(
        "barrier_pool",
        lambda x, lengths: dk.barrier_pool(x, x[:, :1].sigmoid(), 5, 1.0, lengths=lengths),
        lambda n: [],
    ),
    Op("span_max_pool", dk.span_max_pool, lambda n: []),
    Op("segmentation_loss", _loss, lambda n: []),
]


@pytest.mark.parametrize("op", EVERY_OP, ids=str)
def test_torch_func_gives_what_autograd_and_a_loop_give(op):
    lengths = torch.tensor([12, 7])
    x, *parameters = op.inputs(channels=4, frames=12, lengths=lengths)

    def run(x, lengths=lengths):
        return op.call(x, *parameters, lengths=lengths)

    y = run(leaf := x.clone().requires_grad_())
    upstream = torch.randn_like(y)
    (expected,) = torch.autograd.grad(y, leaf, upstream)
    assert_close(func.grad(lambda x: (run(x) * upstream).sum())(x), expected)
    forward = func.jacfwd(lambda x: (run(x) * upstream).sum())(x)
    assert_close(forward, expected)
    _, linear = func.linearize(lambda x: (run(x) * upstream).sum(), x)
    assert_close(linear(expected), expected.square().sum())
    videos = x[:, None], lengths[:, None]
    assert_close(
        func.vmap(run)(*videos), torch.stack([run(*own) for own in zip(*videos, strict=True)])
    )
    if op.name != "barrier_pool":
        with dk.backend("cpu"), pytest.raises(dk.BackendError, match=r"torch\.func.*reference"):
            func.vmap(run)(*videos)


@pytest.mark.parametrize("op", EVERY_OP, ids=str)
@pytest.mark.parametrize("by", ["vmap", "is_grads_batched"])
def test_a_batch_of_gradients_is_right_or_names_the_way_round(op, by):
    lengths = torch.tensor([12, 7])
    x, *parameters = op.inputs(channels=4, frames=12, lengths=lengths)
    y = op.call(x.requires_grad_(), *parameters, lengths=lengths)
    upstreams = torch.randn(3, *y.shape)

    def gradient(upstream, **options):
        return torch.autograd.grad(y, x, upstream, retain_graph=True, **options)[0]

    def batched():
        if by == "vmap":
            return func.vmap(gradient)(upstreams)
        return gradient(upstreams, is_grads_batched=True)

    expected = torch.stack([gradient(upstream) for upstream in upstreams])
    try:
        found = batched()
    except RuntimeError as error:
        if 'backend("reference")' not in str(error):
            raise
        with dk.backend("reference"):
            y = op.call(x, *parameters, lengths=lengths)
        found = batched()
    assert_close(found, expected)


def test_a_stage_gives_each_videos_own_gradients():
    stage, x = dk.nn.SingleStageModel(2, 8, 5, 3).eval(), torch.randn(2, 1, 5, 20)
    parameters = dict(stage.named_parameters())
    gradient = func.grad(lambda p, video: func.functional_call(stage, p, video).square().sum())
    each = func.vmap(gradient, (None, 0))(parameters, x)
    stage(x[1]).square().sum().backward()
    for name, parameter in parameters.items():
        assert_close(each[name][1], parameter.grad)


@needs_script
@pytest.mark.parametrize(
    "make",
    [
        lambda: dk.nn.DilatedConv1d(4, 4),
        lambda: dk.nn.Projection(4, 4),
        lambda: dk.nn.DilatedResidualLayer(1, 4, 4),
        lambda: dk.nn.DilatedStack([]),
        lambda: dk.nn.DualDilatedLayer(1, 2, 4),
        lambda: dk.nn.SelfLocalAttention(4),
        lambda: nn.Sequential(dk.nn.SingleStageModel(2, 4, 4, 4)),
    ],
)
def test_scripting_a_module_names_the_way_round(make):
    with pytest.raises(RuntimeError, match=r"Use torch\.export"):
        torch.jit.script(make())


@needs_script
def test_scripting_an_op_names_the_way_round():
    def caller(x):
        return dk.ltam(x, 5)

    for function in (caller, *(getattr(dk, op.name) for op in EVERY_OP)):
        with pytest.raises(RuntimeError, match=r"Use torch\.export"):
            torch.jit.script(function)
