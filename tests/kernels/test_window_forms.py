"""Attention over dilated taps, whole blocks and every G-th frame, with hard masks and dropout."""

import pytest
import torch

import dass_kernels as dk
from dass_kernels.gpu import first_use
from testing import emulation, tensors
from testing.compare import assert_all_close, assert_close, outputs_and_gradients
from testing.targets import GPU_TARGETS, TARGETS

FORMS = [
    {"window": 5, "dilation": 4, "soft": True},
    {"window": 7, "dilation": 40},
    {"window": 1, "overlap": (3, 1), "dilation": 3},
    {"window": 21, "dilation": 2, "soft": True},
    {"window": 64, "overlap": (32, 32)},
    {"window": 6, "overlap": (0, 9), "dilation": 2, "soft": True},
    {"window": 5, "overlap": (0, 0)},
    {"window": 4, "blocks": "corrected", "dilation": 2},
    {"dilation": 3},
    {"dilation": 2, "causal": True},
    {},
]


@pytest.fixture(params=[target for target in TARGETS if target.backend != "cuda"], ids=str)
def target(request):
    with request.param.active():
        yield request.param


def by_the_definition(x, mask, kept, window=None, overlap=None, dilation=1, **options):
    """On a matrix of all pairs, with room for the zero keys on either side."""
    (q, k, v), frames = x.split(5), x.shape[1]
    room = (window + sum(overlap or [0]) + 2) * dilation if window else 0
    t, j = torch.arange(frames)[:, None], torch.arange(-room, frames + room)
    near, i, n = (t - j) % dilation == 0, t // dilation, j // dilation
    seen, blocks = (j >= 0) & (j < frames), options.get("blocks")
    if blocks:
        seen, overlap = seen & (n - i >= -2) & (n - i < 2), (2, 2)
    if overlap:
        start = i // window * window
        near &= (n >= start - overlap[0]) & (n < start + window + overlap[1])
    elif window:
        near &= (n - i).abs() <= window // 2
    near &= (j <= t) | (not options.get("causal"))
    index = j.clamp(0, frames - 1)
    scores = q.T @ (k[:, index] * ((j >= 0) & (j < frames))) / 5**0.5
    seen = (seen & mask[index]).double()
    terms = (scores - scores.where(near, -1e3).amax(1, True)).where(near, -1e3).exp()
    terms = terms * (seen + (1e-6 if blocks or options.get("soft") else 0))
    weights = terms / terms.sum(1, keepdim=True).clamp(min=1e-300) * seen
    return v[:, index] @ (weights * kept[index].T).T


@pytest.mark.parametrize("options", FORMS, ids=str)
@pytest.mark.parametrize("masks_and_drops", [False, True])
def test_each_form_is_its_definition(target, options, masks_and_drops):
    frames, short = (37, 20) if target.emulated else (530 if target == TARGETS[0] else 140, 70)
    x, grad_y = torch.randn(2, 2, 15, frames)
    x[:, :5] *= 6
    lengths, rate = torch.tensor([short, frames]), 0.4 * masks_and_drops
    mask = torch.ones(2, 1, frames, dtype=torch.bool)
    if masks_and_drops:
        mask = torch.rand(mask.shape) > 0.3
        mask[1, :, frames // 2 :] = False
    kept = target.dropout(rate)(torch.ones(2, frames, frames).double(), 0)

    def ours(x):
        given = mask if masks_and_drops else None
        more = {"lengths": lengths, "mask": given, "dropout": rate, "training": True}
        return dk.window_attention(*x.split(5, 1), **options, **more)

    def defined(x):
        videos = [
            by_the_definition(x[b, :, :n], mask[b, 0], kept[b, :n, :n], **options)
            for b, n in enumerate(lengths)
        ]
        return torch.stack([torch.nn.functional.pad(y, (0, frames - y.shape[1])) for y in videos])

    expected = outputs_and_gradients(defined, [x.double()], grad_y[:, :5])
    own = tensors.arranged(x, "transposed") if masks_and_drops else x
    assert_all_close(target.run(ours, [own], grad_y[:, :5]), expected)
    if target == TARGETS[0]:
        assert_all_close(target.reference(ours, [x], grad_y[:, :5]), expected)


@pytest.mark.parametrize("options", [FORMS[0], FORMS[4], FORMS[8]], ids=str)
def test_a_frame_with_no_key_gives_zero_and_passes_no_gradient(target, options):
    x, mask = torch.randn(1, 4, 9), torch.zeros(1, 1, 9, dtype=torch.bool)
    options = options | {"soft": False, "mask": mask}
    for result in target.run(lambda x: dk.window_attention(x, x, x, **options), [x], x):
        assert not result.any()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("options", [FORMS[0], FORMS[8]], ids=str)
def test_dropout_keeps_the_mean_and_is_off_in_evaluation(backend, options):
    ones, options = torch.ones(4, 1, 900), options | {"soft": False, "dropout": 0.3}
    with dk.backend(backend):
        y = dk.window_attention(ones, ones, ones, training=True, **options)
        assert_close(dk.window_attention(ones, ones, ones, **options), ones)
    assert abs(y.mean() - 1) < 0.03 and y.std() > 0.02


@pytest.mark.parametrize("options", [FORMS[0], FORMS[8]], ids=str)
def test_results_do_not_depend_on_the_number_of_threads(options):
    x, results = torch.randn(1, 8, 1100), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        function = lambda x: dk.window_attention(x, x, x, **options)  # noqa: E731
        results.append(outputs_and_gradients(function, [x], x))
    assert_all_close(*results, 0)


@pytest.mark.parametrize(
    ("options", "kernels"),
    [
        (FORMS[0], ["attend_taps", "tap_grads"]),
        (FORMS[4], ["attend", "key_grads", "query_grads"]),
        (FORMS[8], ["attend", "key_grads", "query_grads"]),
    ],
)
def test_launches_on_a_gpu(options, kernels):
    x = torch.randn(1, 32, 300, requires_grad=True)
    with emulation.stubbed_launches() as launches, dk.backend("triton"):
        dk.window_attention(x, x, x, dropout=0.2, training=True, **options).backward(x.detach())
    assert launches == dict.fromkeys(kernels, 1)


def test_the_first_use_check_tells_the_forms_apart_and_passes(monkeypatch):
    monkeypatch.setattr(first_use, "_verdicts", {})
    with GPU_TARGETS[1].active(checked=True):
        (x,) = GPU_TARGETS[1].place(torch.randn(1, 4, 3))
        for options in (FORMS[0], FORMS[8]):
            dk.window_attention(x, x, x, dropout=0.2, training=True, **options)
    assert list(first_use._verdicts.values()) == [None, None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dilation": 0}, "dilation must be"),
        ({"overlap": (1, 1)}, "overlap needs a window"),
        ({"window": 4, "overlap": (1, 1), "causal": True}, "neither causal nor blocks"),
        ({"window": 4, "overlap": 2}, "two integers"),
        ({"window": 4, "overlap": (-1, 2)}, "two integers"),
        ({"soft": True}, "soft needs a window"),
        ({"dropout": 2}, "dropout must be"),
        ({"mask": torch.ones(1, 1, 9)}, "hard mask must be boolean"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        dk.window_attention(*torch.zeros(3, 1, 2, 9), **options)
