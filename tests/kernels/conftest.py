import pytest
import torch

from testing import emulation
from testing.ops import OPS
from testing.targets import TARGETS


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    if request.param.emulated and request.node.get_closest_marker("too_big_to_emulate"):
        pytest.skip("too big to emulate; it runs on a GPU")
    with request.param.active():
        yield request.param


@pytest.fixture(params=OPS, ids=str)
def op(request):
    return request.param


def pytest_collection_modifyitems(items):
    """The cuda backend has neither attention nor a block's tail."""

    def exists(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        backend = getattr(given.get("target"), "backend", None)
        return backend != "cuda" or str(given.get("op")) not in ("window_attention", "conv_block")

    items[:] = filter(exists, items)


@pytest.fixture(autouse=True)
def _no_choices_yet():
    with emulation.no_choices():
        yield


@pytest.fixture(autouse=True)
def _empty_tensors_hold_nan():
    """So that an element which a kernel never writes cannot pass by luck."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
