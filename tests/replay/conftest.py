import pytest
import torch

from dass_kernels.guards import checks
from dass_kernels.replay import capture
from testing.recorder import ReplayByOps

NEEDS_A_CARD = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def stand_in(monkeypatch):
    """Makes the CPU record as a card does."""
    recorder = ReplayByOps()
    monkeypatch.setattr(capture, "recorder_for", lambda device: recorder)
    # On a card, `accelerate` compares a mask once. On a CPU it does so on every call.
    monkeypatch.setattr(checks, "_is_on_the_host", lambda tensor: False)
    return recorder


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.without_gpu),
        pytest.param("cuda", marks=NEEDS_A_CARD),
    ]
)
def device(request, monkeypatch):
    if request.param == "cpu":
        request.getfixturevalue("stand_in")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return request.param
