import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dass_kernels as dk
from dass_kernels import cpu, dispatch


@pytest.fixture
def no_extension(monkeypatch):
    monkeypatch.setattr(cpu, "_why_missing", "the dog ate it")
    monkeypatch.setattr(dispatch, "_warned", set())


def test_the_fused_backend_is_the_default():
    assert dk.explain().backend == "cpu"
    assert "Ltam" in dk.ltam(torch.randn(1, 2, 9, requires_grad=True)).grad_fn.name()


def test_float64_runs_on_the_reference_without_a_warning():
    assert dk.explain("cpu", torch.float64).backend == "reference"
    with warnings.catch_warnings(action="error"):
        assert dk.ltam(torch.randn(1, 2, 9).double()).dtype == torch.float64


def test_shapes_can_be_worked_out_on_the_meta_device(op):
    inputs = [tensor.to("meta") for tensor in op.inputs()]
    assert op.call(*inputs).shape == inputs[0].shape


def test_a_named_backend_never_falls_back():
    with dk.backend("cpu"), pytest.raises(dk.BackendError, match="float64"):
        dk.ltam(torch.randn(1, 2, 9).double())


def test_a_named_backend_says_why_it_is_missing(no_extension):
    with dk.backend("cpu"), pytest.raises(dk.BackendError, match="the dog ate it"):
        dk.ltam(torch.randn(1, 2, 9))


def test_a_missing_extension_warns_once(no_extension):
    with pytest.warns(dk.SlowBackendWarning, match="the dog ate it") as caught:
        for _ in range(3):
            dk.ltam(torch.randn(1, 2, 9))
    assert len(caught) == 1


def test_the_choice_is_restored_after_an_error():
    with pytest.raises(KeyError), dk.backend("reference"):
        assert dk.explain().backend == "reference"
        raise KeyError
    assert dk.explain().backend == "cpu"


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match="choose from"), dk.backend("fast"):
        pass
    with pytest.raises(ValueError, match="cannot run"), cpu.instruction_set("mmx"):
        pass


def test_blocks_that_overlap_in_two_threads_each_end_on_their_own():
    first, second = dk.backend("cpu"), dk.backend("reference")
    with ThreadPoolExecutor(1) as other:
        first.__enter__()
        assert other.submit(dispatch.requested).result() == "cpu"
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        inside = dispatch.requested()
        other.submit(second.__exit__, None, None, None).result()
    assert (inside, dispatch.requested()) == ("reference", None)


@pytest.mark.parametrize("opens", [False, True])
def test_a_compiled_block_keeps_what_another_thread_did_while_it_ran(opens):
    other = dk.backend("reference")

    def interrupted(graph, _):
        def run(*inputs):
            other.__enter__() if opens else other.__exit__(None, None, None)
            return graph(*inputs)

        return run

    def inside(x):
        with dk.backend("cpu"):
            return dk.ltam(x, 5)

    if not opens:
        other.__enter__()
    torch.compile(inside, fullgraph=True, backend=interrupted)(torch.randn(1, 2, 9))
    after = dispatch.requested()
    if opens:
        other.__exit__(None, None, None)
    assert after == ("reference" if opens else None)


def test_compiled_code_follows_blocks_around_it_and_inside_it():
    graphs, x = [], torch.randn(1, 2, 9)

    def keep(graph, _):
        graphs.append("ltam_forward" in graph.print_readable(print_output=False))
        return graph

    def inside(x):
        with dk.backend("reference"):
            return dk.ltam(x, 5)

    around = torch.compile(lambda x: dk.ltam(x, 5), fullgraph=True, backend=keep)
    around(x)
    with dk.backend("reference"):
        around(x)
    torch.compile(inside, fullgraph=True, backend=keep)(x)
    assert (graphs, dispatch.requested()) == ([True, False, False], None)
