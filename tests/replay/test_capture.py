"""The recorder of CUDA graphs: the order of its calls to torch, and on a card its results."""

import contextlib
import gc
import threading
import warnings
from unittest import mock

import pytest
import torch

from dass_kernels.replay.capture import CudaRecorder
from tests.replay.conftest import NEEDS_A_CARD


@pytest.fixture
def cuda(monkeypatch):
    """Logs the calls to torch.cuda, and checks them against its signatures."""
    log = mock.Mock()
    log.attach_mock(mock.create_autospec(torch.cuda.CUDAGraph, instance=True), "graph")
    log.current_stream.return_value = log.default_stream.return_value = log.default
    log.Stream.return_value, log.CUDAGraph.return_value = log.side, log.graph
    log.stream.return_value = contextlib.nullcontext()
    names = "current_stream default_stream Stream stream CUDAGraph graph_pool_handle"
    for name in [*names.split(), "get_sync_debug_mode", "set_sync_debug_mode"]:
        monkeypatch.setattr(torch.cuda, name, getattr(log, name))
    return log


@pytest.mark.without_gpu
@pytest.mark.parametrize("fails", [False, True])
def test_a_capture_is_ordered_after_queued_work_and_always_ends(cuda, fails):
    def work():
        cuda.work()
        assert not gc.isenabled() and torch.is_inference_mode_enabled()
        return 1 // (not fails)

    with torch.inference_mode(), contextlib.suppress(ZeroDivisionError):
        assert CudaRecorder().record(work)() == 1
    order = [name for name, *_ in cuda.mock_calls if "." in name or name == "work"]
    assert gc.isenabled() and order == [
        *("side.wait_stream", "graph.capture_begin", "work", "graph.capture_end"),
        *("default.wait_stream", *["graph.replay"] * (not fails)),
    ]


@pytest.mark.without_gpu
def test_only_this_threads_waits_are_reported_and_other_warnings_pass(cuda):
    def wait():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    with mock.patch.object(warnings, "showwarning") as shown:
        with CudaRecorder().reporting_waits(cuda.report):
            wait(), wait(), warnings.warn("something else", stacklevel=1)
            (other := threading.Thread(target=wait)).start(), other.join()
        assert [str(call.args[0]) for call in shown.mock_calls] == ["something else"]
    assert cuda.report.call_count == 2
    cuda.set_sync_debug_mode.assert_called_with(cuda.get_sync_debug_mode.return_value)


@NEEDS_A_CARD
def test_the_pool_outlives_its_graphs():
    recorder, x = CudaRecorder(), torch.ones(3, device="cuda")
    for factor in (2, 3):
        with torch.inference_mode(factor == 2):
            assert recorder.record(lambda factor=factor: x * factor)().tolist() == [factor] * 3
