import contextlib
import gc
import importlib
import os
import pkgutil

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this once, when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("testing", "tests.accelerate.checks", "tests.stack.lab")

# Hypothesis draws constants from whichever of the project's modules have been imported, so its
# examples would otherwise depend on the tests that ran before.
for package in map(importlib.import_module, ("dass", "dass_kernels")):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        with contextlib.suppress(ImportError):
            if module.name != "dass.__main__":
                importlib.import_module(module.name)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """A long test that started last would leave the other workers idle."""
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


def pytest_collection_finish():
    """The modules and the collected tests live to the end, so the collector need not scan them."""
    gc.freeze()


def pytest_unconfigure():
    """Triton's bindings would report frozen objects as leaks when Python exits."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _seeded_and_restored():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
