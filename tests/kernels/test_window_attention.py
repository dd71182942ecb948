import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import dass_kernels as dk
from testing import strategies, tensors
from testing.compare import (
    TF32_TOLERANCE,
    assert_all_close,
    assert_close,
    outputs_and_gradients,
)
from testing.targets import GPU_TARGETS, TARGETS

WINDOWS = [
    {},
    {"causal": True},
    *({"window": size} for size in (3, 21, 151, 1001)),
    *({"window": size, "causal": True} for size in (2, 40, 200)),
    *({"window": size, "blocks": "released"} for size in (2, 6, 16, 64, 256)),
    *({"window": size, "blocks": "corrected"} for size in (2, 4, 32, 100, 512)),
]


@pytest.fixture(params=[target for target in TARGETS if target.backend != "cuda"], ids=str)
def target(request):
    with request.param.active():
        yield request.param


def joined(widths, **options):
    """With one tensor for q, k and v. A lone key gives q and k no gradient to compare with."""
    return lambda x: dk.window_attention(*x.split([widths[0], *widths], 1), **options)


@strategies.given_on_each_target(
    batch=strategies.batches(),
    widths=st.tuples(*[st.sampled_from([1, 7, 16, 32, 33, 70])] * 2),
    options=st.sampled_from(WINDOWS),
)
def test_matches_the_reference(target, batch, widths, options):
    batch.start()
    x = torch.randn(batch.videos, 2 * widths[0] + widths[1], batch.frames)
    function = joined(widths, lengths=batch.lengths, **options)
    target.check(function, [batch.input(x)], batch.grad(widths[1]))


@pytest.mark.parametrize("options", WINDOWS, ids=str)
def test_every_window_on_sharp_scores_in_three_layouts(target, options):
    # Scores differ by more than ln(1e6), so a soft mask is far from a hard one.
    lengths = torch.tensor([70, 3] if target.emulated else [421, 70])
    q, k, v, grad_y = torch.randn(4, 2, 8, int(lengths[0]))
    inputs = [6 * q, tensors.arranged(k, "transposed"), tensors.arranged(v, "stepped")]
    target.check(lambda *qkv: dk.window_attention(*qkv, lengths=lengths, **options), inputs, grad_y)


def by_the_definition(q, k, v, window=None, causal=False, blocks=None, weights=None):
    """One frame at a time, as the docs state it."""
    frames, columns = q.shape[2], []
    for t in range(frames):
        if blocks and window > 1:
            start = t // window * window - window // 2
            keys = range(start, start + 2 * window)
            seen = keys[:-1] if blocks == "released" else range(t - window // 2, t + window // 2)
        else:
            reach = frames if window is None else window - 1 if causal else window // 2
            keys = seen = range(max(0, t - reach), min(frames, t + 1 + (0 if causal else reach)))
        real = torch.tensor([0 <= j < frames for j in keys])
        mask = (real & torch.tensor([j in seen for j in keys])).double()
        index = torch.tensor(keys).clamp(0, frames - 1)
        mask = mask if weights is None else mask * weights[index]
        scores = q[0, :, t] @ (k[0][:, index] * real) / q.shape[1] ** 0.5
        columns.append(v[0][:, index] @ ((scores + (mask + 1e-6).log()).softmax(0) * mask))
    return torch.stack(columns, 1)[None]


@pytest.mark.parametrize("options", [*WINDOWS, {"window": 1, "blocks": "released"}], ids=str)
def test_the_reference_is_the_definition(options):
    q, k, v, grad_y = torch.randn(4, 1, 5, 75).double()
    inputs = [6 * q, k, v[:, :3]]
    assert_all_close(
        *(
            outputs_and_gradients(lambda *qkv, f=f: f(*qkv, **options), inputs, grad_y[:, :3])
            for f in (dk.window_attention, by_the_definition)
        )
    )


@pytest.mark.parametrize(
    ("window", "blocks"), [(1, "released"), (4, "corrected"), (128, "released")]
)
def test_a_mask_hides_keys_as_softly_as_the_window_does(target, window, blocks):
    x, grad_y = torch.randn(2, 2, 15, 140)
    x[:, :5] *= 6
    mask = torch.randint(3, (2, 2, 140)) / 2
    mask[1, :, :100] = 1
    function = joined((5, 5), window=window, blocks=blocks, mask=mask)
    actual = target.check(function, [x], grad_y[:, :5])
    expected = by_the_definition(*x[1:].double().split(5, 1), window, False, blocks, mask[1, 0])
    assert_close(actual[0][1:], expected)


def test_a_hidden_key_still_takes_weight(target):
    q, k, v = target.place(*(torch.tensor([[[value]]]) for value in (1.0, -14.0, 1.0)))
    # Beside the one real key there are three zero keys, each at a millionth of exp(0).
    expected = 1 / (1 + 3e-6 * torch.tensor(14.0).exp())
    assert_close(dk.window_attention(q, k, v, 2, blocks="released").flatten()[0], expected)


def test_a_causal_window_never_sees_the_future(target):
    (x,) = target.place(torch.randn(1, 8, 100))
    changed = torch.cat([x[:, :, :70], x[:, :, 70:] + 1], 2)
    for window in (None, 9):
        first, second = (dk.window_attention(u, u, u, window, causal=True) for u in (x, changed))
        assert torch.equal(first[:, :, :70], second[:, :, :70])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("which", range(3))
def test_nan_reaches_every_frame_that_sees_it_and_stays_near(target, which, value):
    inputs = torch.rand(3, 2, 8, 200)
    inputs[which, 0, 3, 35] = value
    bad = ~dk.window_attention(*target.place(*inputs), 9).isfinite().all(1).cpu()
    assert bad[0, 35] if which == 0 else bad[0, 31:40].all()
    assert not bad[0, 128:].any() and not bad[1].any()


def test_results_do_not_depend_on_the_number_of_threads():
    x, results = torch.randn(1, 24, 1000), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(outputs_and_gradients(joined((8, 8), window=301), [x], x[:, :8]))
    assert_all_close(*results, 0)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in torch.utils._pytree.tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                size = tensor.untyped_storage().nbytes() // tensor.element_size()
                self.elements = max(self.elements, size)
        return result


@pytest.mark.parametrize(
    ("backend", "options"),
    [("cpu", {}), ("cpu", {"window": 512, "blocks": "released"}), ("reference", {})],
)
def test_no_tensor_grows_with_the_window(backend, options):
    x, lengths = torch.randn(2, 13, 1500), torch.tensor([1500, 700])
    with dk.backend(backend), LargestTensor() as largest:
        outputs_and_gradients(joined((5, 3), lengths=lengths, **options), [x], x[:, :3])
    assert largest.elements <= x.numel()


def test_tf32_follows_the_matmul_switch():
    target, x = GPU_TARGETS[1], torch.randn(1, 48, 70)
    with target.active():
        strict = target.check(joined((16, 16), window=21), [x], x[:, :16])
        torch.set_float32_matmul_precision("high")
        try:
            rounded = target.check(joined((16, 16), window=21), [x], x[:, :16], TF32_TOLERANCE)
        finally:
            torch.set_float32_matmul_precision("highest")
    with pytest.raises(AssertionError):
        assert_all_close(rounded, strict)


def test_the_whole_video_is_torchs_attention(target):
    q, k, v = torch.randn(3, 2, 16, 90)
    expected = F.scaled_dot_product_attention(q.mT, k.mT, v.mT, scale=0.1).mT
    assert_close(dk.window_attention(*target.place(q, k, v), scale=0.1), expected)


def test_the_cuda_backend_says_that_it_lacks_the_op():
    with dk.backend("cuda"), pytest.raises(dk.BackendError, match="cpu and triton do"):
        dk.window_attention(*torch.zeros(3, 1, 2, 9))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 4}, "odd unless causal"),
        ({"window": 0}, "window must be"),
        ({"window": 3, "blocks": "released"}, "1 or even"),
        ({"window": 4, "blocks": "released", "causal": True}, "cannot be causal"),
        ({"window": 4, "blocks": "fixed"}, "blocks must be"),
        ({"scale": torch.inf}, "scale"),
        ({"mask": torch.ones(1, 1, 9)}, "needs blocks"),
        ({"v": torch.zeros(1, 2, 8)}, "videos and frames"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        dk.window_attention(**dict.fromkeys("qkv", torch.zeros(1, 2, 9)) | options)
