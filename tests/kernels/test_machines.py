"""Machines with an old driver, an old card or no compiler, and the choice of backend on a GPU."""

from types import SimpleNamespace

import pytest
import torch

import dass_kernels as dk
from dass import DassError
from dass.cli import main
from dass.devices import UnusableGpuWarning, choose_device
from dass_kernels import cuda, dispatch, triton
from dass_kernels.gpu import hardware
from testing import emulation, tensors
from testing.compare import assert_close
from testing.targets import tf32

pytestmark = pytest.mark.without_gpu

CARDS = {"Tesla V100": (7, 0), "Tesla T4": (7, 5), "RTX 4090": (8, 9), "Future": (13, 0)}
GPU = torch.device("cuda", 0)
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)."


@pytest.fixture
def machine(monkeypatch):
    """Gives torch those cards. Without any, there is one whose driver is too old."""
    caches = (hardware.capability, cuda.why_missing, triton.why_missing)

    def install(*names):
        def properties(device=0):
            if not names:
                raise RuntimeError(OLD_DRIVER)
            name = names[getattr(device, "index", device)]
            return SimpleNamespace(name=name, major=CARDS[name][0], minor=CARDS[name][1])

        stand_ins = {
            "is_available": lambda: bool(names),
            "device_count": lambda: len(names) or 1,
            "current_device": lambda: properties() and 0,
            "get_device_properties": properties,
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90a", "compute_120"],
        }
        for name, function in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(cuda, "load", lambda: (None, None))
        monkeypatch.setattr(cuda, "_card", lambda index: (75, 65536))
        for cache in caches:
            cache.cache_clear()

    yield install
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    ("cards", "cause"),
    [((), "driver on your system is too old"), (["Tesla V100"], "no code for the Tesla V100")],
)
def test_a_gpu_that_torch_cannot_use_is_explained_and_passed_over(machine, capsys, cards, cause):
    machine(*cards)
    with pytest.warns(UnusableGpuWarning, match=f"running on the CPU.*{cause}"):
        assert choose_device(None) == torch.device("cpu")
    for name in ("cuda", "cuda:0"):
        with pytest.raises(DassError, match=f"cannot use {name}: .*{cause}"):
            choose_device(name)
    with pytest.raises(SystemExit, match="0"):
        main(["info"])
    assert cause in " ".join(capsys.readouterr().out.split())
    assert cause in dk.explain(GPU).reason


def test_the_first_card_that_torch_can_use_is_the_default(machine):
    machine("Tesla V100", "RTX 4090", "Future")
    assert choose_device(None) == choose_device("cuda") == torch.device("cuda", 1)
    assert choose_device("cuda:2") == torch.device("cuda", 2)


def test_a_t4_has_the_cuda_kernels_and_not_tritons(machine):
    machine("Tesla T4")
    assert dk.explain(GPU).backend == "cuda"
    assert "8.0 or later, and the Tesla T4 has 7.5" in triton.why_missing(GPU)


def test_a_t4_leaves_half_precision_convolutions_to_torch(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    x, weight = torch.randn(1, 4, 9).half(), torch.randn(4, 4, 1).half()
    with emulation.emulate("cuda"), emulation.dispatched_as_on_a_gpu(), emulation.card("T4"):
        monkeypatch.setattr(triton, "why_missing", lambda device: "too old")
        with pytest.warns(dk.SlowBackendWarning, match="plain PyTorch.*only in float32"):
            assert_close(dk.projection(x, weight, None), torch.conv1d(x, weight))


@pytest.mark.parametrize("variables", [{"PATH": ""}, {"CC": "/no/such/cc"}])
def test_triton_is_passed_over_without_a_c_compiler(machine, monkeypatch, variables):
    machine("RTX 4090")
    monkeypatch.delenv("CC", raising=False)
    assert triton.why_missing.__wrapped__(GPU) is None
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(cuda, "load", lambda: (None, "nvcc was not found"))
    choice = dk.explain(GPU)
    assert choice.backend == "reference" and "Triton needs a C compiler" in choice.reason


def layer(width, taps=3):
    return dk.dilated_residual(torch.ones(1, width, 2), *tensors.layers(1, width, taps), 1)


def projection(ins, outs):
    return dk.projection(torch.ones(1, ins, 2), torch.ones(outs, ins, 1), None)


@pytest.mark.parametrize(
    ("call", "expected", "in_strict_float32", "without_triton"),
    [
        (lambda: layer(64), "stage cuda", "dilated_stack cuda", "stage cuda"),
        (lambda: layer(64, 7), "dilated_stack cuda", "dilated_stack cuda", "dilated_stack cuda"),
        (lambda: layer(128), "dilated_stack triton", "dilated_stack cuda", "dilated_stack cuda"),
        (
            lambda: layer(256),
            "dilated_stack triton",
            "dilated_stack cuda",
            "dilated_stack reference",
        ),
        (lambda: projection(128, 64), *["dilated_conv1d cuda"] * 3),
        (lambda: projection(2048, 64), "dilated_conv1d triton", *["dilated_conv1d cuda"] * 2),
        (lambda: dk.ltam(torch.ones(1, 64, 2)), *["ltam cuda"] * 3),
        (lambda: dk.window_attention(*torch.ones(3, 1, 8, 2)), *["window_attention reference"] * 3),
    ],
)
@pytest.mark.filterwarnings("ignore::dass_kernels.SlowBackendWarning")
def test_explain_names_what_ran_for_each_shape(
    monkeypatch, call, expected, in_strict_float32, without_triton
):
    def what_ran():
        before = emulation.cuda_state().launches
        launches.clear()
        with emulation.no_choices():
            call()
            ((op, choice),) = dk.explain().ops.items()
        assert bool(launches) == (choice.backend == "triton")
        assert (emulation.cuda_state().launches > before) == (choice.backend == "cuda")
        return f"{op.split()[0]} {choice.backend}"

    with emulation.stubbed_launches() as launches, monkeypatch.context() as patch:
        assert what_ran() == expected
        with tf32(False):
            assert what_ran() == in_strict_float32
        patch.setattr(triton, "why_missing", lambda device: "it is gone")
        assert what_ran() == without_triton
