"""The check that each variant of a GPU op passes before it is used."""

import importlib
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import dass_kernels as dk
from dass_kernels import dispatch
from dass_kernels.gpu import first_use
from testing import tensors
from testing.compare import assert_all_close, outputs_and_gradients
from testing.ops import DROPOUT_OPS, OPS
from testing.targets import GPU_TARGETS, default_gpu_dispatch, tf32


@pytest.fixture(autouse=True)
def _nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(dispatch, "_warned", set())


@pytest.fixture(params=GPU_TARGETS, ids=str)
def target(request):
    with request.param.active(checked=True):
        yield request.param


@contextmanager
def spoilt(backend, op, direction, factor=1.001, when=lambda *arguments: True):
    """Multiplies the first result of that pass."""
    passes = importlib.import_module(f"dass_kernels.{backend}.{op}")
    right = getattr(passes, direction)

    def wrong(*arguments):
        results = right(*arguments)
        if when(*arguments):
            (results if torch.is_tensor(results) else results[0]).mul_(factor)
        return results

    with mock.patch.object(passes, direction, wrong):
        yield


@pytest.mark.parametrize(
    ("name", "module", "direction"),
    [
        ("ltam", "ltam", "backward"),
        ("dilated_conv1d", "dilated_conv1d", "forward"),
        ("dilated_residual", "dilated_stack", "backward"),
        ("dropout_add", "dropout_add", "forward"),
    ],
)
def test_a_named_backend_that_is_wrong_raises(target, name, module, direction):
    op = next(op for op in OPS if op.name == name)
    x, *parameters = target.place(*op.inputs())
    with spoilt(target.backend, module, direction):
        for _ in range(2):
            with pytest.raises(dk.BackendError, match=f"{target.backend} backend failed its check"):
                op.call(x.requires_grad_(), *parameters)


def test_a_check_runs_once_and_draws_no_random_numbers(target):
    (x,), state = target.place(torch.ones(1, 3, 9)), torch.get_rng_state()
    with torch.inference_mode():
        dk.ltam(x, 5)
    assert torch.equal(torch.get_rng_state(), state) and len(first_use._verdicts) == 1
    with mock.patch.object(first_use, "Sample", side_effect=AssertionError("checked twice")):
        dk.ltam(x.repeat(2, 1, 3), 5)


@pytest.mark.parametrize(
    "fault",
    [
        lambda grad_y, x, *_: x.shape[1] == 72,
        lambda grad_y, x, *_: x.stride(1) == 1,
        lambda *_: torch.backends.cudnn.allow_tf32,
    ],
    ids=["width", "layout", "precision"],
)
def test_a_fault_in_one_variant_is_caught_after_another_passed(target, fault):
    def project(channels, layout):
        x, weight = target.place(torch.ones(1, channels, 9), torch.ones(8, channels, 1))
        dk.projection(tensors.arranged(x, layout), weight.requires_grad_(), None)

    with spoilt(target.backend, "dilated_conv1d", "backward", 1.03, fault):
        project(64, "contiguous")
        with tf32(True), pytest.raises(dk.BackendError, match="72/8 channels last"):
            project(72, "transposed")


@pytest.mark.parametrize("wrong", [["cuda"], ["cuda", "triton"]], ids="-".join)
def test_by_default_a_wrong_backend_warns_once_and_the_next_runs(wrong):
    op = OPS[0]
    with (
        default_gpu_dispatch(checked=True) as device,
        spoilt(wrong[0], "ltam", "forward", 1.1),
        spoilt(wrong[-1], "ltam", "forward", 1.1),
        pytest.warns(dk.SlowBackendWarning, match="cuda backend failed its check") as caught,
    ):
        x = op.inputs()[0].to(device)
        results = [outputs_and_gradients(op.call, [x], x) for _ in range(2)]
    (warning,) = caught
    assert ("on Triton", "on plain PyTorch")[len(wrong) - 1] in str(warning.message)
    assert_all_close(results[1], outputs_and_gradients(op.call, [x.double()], x))


def test_kernels_that_do_not_compile_count_as_wrong():
    with (
        default_gpu_dispatch(checked=True) as device,
        mock.patch("dass_kernels.triton.span_max_pool.forward", side_effect=OSError("no Python.h")),
        pytest.warns(dk.SlowBackendWarning, match="OSError: no Python.h"),
    ):
        assert dk.span_max_pool(torch.ones(1, 1, 2, device=device)).tolist() == [[[1, 1, 1]]]


def test_a_capture_never_holds_an_unchecked_kernel(target):
    (x,) = target.place(torch.ones(1, 3, 9))
    capturing = mock.patch.object(first_use, "is_capturing", lambda device: True)
    with capturing, pytest.raises(dk.BackendError, match="once before capturing"):
        dk.ltam(x, 5)
    expected = dk.ltam(x, 5)
    with capturing:
        assert torch.equal(dk.ltam(x, 5), expected)


@contextmanager
def triton_variants():
    """Yields a set that collects what Triton would compile apart."""
    from triton.runtime import interpreter

    launch, seen = interpreter.InterpretedFunction.run, set()

    def describe(value, is_specialised):
        if torch.is_tensor(value):
            return value.dtype, is_specialised and value.data_ptr() % 16 == 0
        return value if is_specialised and not isinstance(value, float) else type(value)

    def watched(self, *args, **kwargs):
        free = self.kwargs.get("do_not_specialize") or ()
        given = dict(zip(self.arg_names, args, strict=False)) | kwargs
        del given["grid"]
        seen.add((self.__name__, *((k, describe(v, k not in free)) for k, v in given.items())))
        return launch(self, *args, **kwargs)

    with mock.patch.object(interpreter.InterpretedFunction, "run", watched):
        yield seen


@pytest.mark.skipif(torch.cuda.is_available(), reason="watches Triton's interpreter")
@pytest.mark.parametrize("op", [OPS[0], OPS[-3], OPS[-1], *DROPOUT_OPS], ids=str)
@pytest.mark.parametrize(
    ("layout", "lengths", "trains"), [("offset", None, True), ("transposed", [9], False)]
)
def test_the_check_runs_every_triton_kernel_that_the_call_does(op, layout, lengths, trains):
    x, *parameters = (t.requires_grad_(trains) for t in op.inputs(1, 7, 9))
    x, lengths = tensors.arranged(x, layout), lengths and torch.tensor(lengths)

    def call():
        y = op.call(x, *parameters, lengths=lengths)
        if trains:
            y.backward(tensors.arranged(y.detach(), "transposed"))

    with GPU_TARGETS[1].active(checked=True), tf32(True):
        with (
            triton_variants() as checked,
            mock.patch.object(dispatch, "first_use", wraps=first_use),
        ):
            variants = []
            dispatch.first_use.failure = lambda *key: variants.append(key)
            call()
            used = set(checked)
            checked.clear()
            assert not any(first_use.failure(*key) for key in variants)
        assert used and used <= checked


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_right_kernels_pass_in_each_precision(dtype):
    with default_gpu_dispatch(checked=True) as device, warnings.catch_warnings(action="error"):
        for op in (OPS[0], OPS[-3], OPS[-1], *DROPOUT_OPS):
            inputs = [t.to(device, dtype).requires_grad_() for t in op.inputs(1, 33, 2)]
            y = op.call(*inputs, lengths=torch.tensor([2]))
        dk.span_max_pool(y)
        dk.segmentation_loss([y], torch.zeros(1, 2, dtype=torch.long, device=device))
    assert len(first_use._verdicts) >= 8
