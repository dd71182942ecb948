import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dass_kernels as dk
from testing import tensors
from testing.compare import assert_all_equal, outputs_and_gradients
from testing.targets import TARGETS


@pytest.fixture(params=[t for t in TARGETS if t.backend != "cuda"], ids=str)
def target(request):
    with request.param.active():
        yield request.param


def gradient_for(x, dense):
    return torch.randn(*x.shape[:2], len(dk.candidate_spans(x.shape[2], dense)))


@pytest.mark.parametrize(("clips", "count"), [(16, 136), (64, 1104), (128, 2548)])
def test_the_published_counts(clips, count):
    assert len(dk.candidate_spans(clips).unique(dim=0)) == count


def test_the_reference_is_each_spans_maximum_and_the_first_of_equals_gets_the_gradient():
    x = torch.randint(3, (2, 3, 21)).double()
    grad_y, grad_x, maxima = gradient_for(x, 3).double(), torch.zeros_like(x), []
    for index, (start, end) in enumerate(dk.candidate_spans(21, 3).tolist()):
        maxima.append(x[..., start:end].amax(2))
        first = torch.from_numpy(x[..., start:end].numpy().argmax(2, keepdims=True))
        grad_x.scatter_add_(2, start + first, grad_y[..., index, None])
    actual = outputs_and_gradients(lambda x: dk.span_max_pool(x, 3), [x], grad_y)
    torch.testing.assert_close(actual, [torch.stack(maxima, 2), grad_x])


@settings(max_examples=12)
@given(
    videos=st.integers(0, 2),
    channels=st.sampled_from([1, 17, 64, 70]),
    clips=st.integers(0, 37),
    dense=st.integers(1, 5),
    layout=st.sampled_from(["contiguous", "transposed"]),
)
def test_any_shape_with_many_ties(target, videos, channels, clips, dense, layout):
    x = tensors.arranged(torch.randn(videos, channels, clips).round().relu(), layout)
    y, _ = target.check(lambda x: dk.span_max_pool(x, dense), [x], gradient_for(x, dense))
    assert (y.mT if x.stride(1) < x.stride(2) else y).is_contiguous()


@pytest.mark.parametrize(("channels", "clips", "dense"), [(600, 128, 16), (20, 256, 64)])
def test_published_sizes_on_several_threads(target, channels, clips, dense):
    if target.emulated:
        channels, dense = 2, 1
    torch.set_num_threads(3)
    # Rising, so that the last clip of the longest span wins.
    x = torch.randn(1, channels, clips) + torch.arange(clips) * torch.rand(channels, 1).round() * 9
    target.check(lambda x: dk.span_max_pool(x, dense), [x], gradient_for(x, dense))


def test_padding_holds_anything_and_comes_out_zero(target):
    lengths, x = torch.tensor([11, 0, 20]), torch.randn(3, 5, 20)
    real = dk.candidate_spans(20, 2)[:, 1] <= lengths[:, None, None]
    grad_y = gradient_for(x, 2).where(real, torch.nan)
    y, grad_x = target.check(
        lambda x: dk.span_max_pool(x, 2, lengths=lengths), [tensors.nan_padded(x, lengths)], grad_y
    )
    alone = target.run(lambda x: dk.span_max_pool(x, 2), [x[:1, :, :11]], grad_y[:1, :, real[0, 0]])
    assert_all_equal([y[:1, :, real[0, 0]], grad_x[:1, :, :11]], alone)
    assert not y[1].any() and not grad_x[0, :, 11:].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_nan_and_infinity_in_each_dtype(target, dtype):
    x = torch.randn(1, 4, 12).to(dtype)
    x[0, 0, 5], x[0, 1, 3], x[0, 2] = torch.nan, torch.inf, -torch.inf
    y, _ = target.check(lambda x: dk.span_max_pool(x, 4), [x], gradient_for(x, 4))
    assert y.dtype == dtype and y[0, 0].isnan().any() and not y[0, 1:].isnan().any()
    with torch.inference_mode():
        again = dk.span_max_pool(*target.place(x), 4)
    torch.testing.assert_close(again, y, rtol=0, atol=0, equal_nan=True)


def test_it_saves_a_byte_a_value_and_compiles_in_one_graph():
    x, saved = torch.randn(2, 9, 24).mT.requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = dk.span_max_pool(x, 2)
    assert [tensor.nbytes for tensor in saved] == [y.numel()]
    torch.library.opcheck(
        torch.ops.dass_kernels.span_max_pool_forward, ("cpu", x.detach(), None, 2, True)
    )
    compiled = torch.compile(dk.span_max_pool, fullgraph=True, backend="aot_eager")
    results = (
        outputs_and_gradients(lambda x, f=f: f(x, 2), [x], y) for f in (compiled, dk.span_max_pool)
    )
    assert_all_equal(*results)


def test_too_many_clips_are_refused():
    with pytest.raises(ValueError, match="256 clips at most"):
        dk.span_max_pool(torch.zeros(1, 1, 257))
