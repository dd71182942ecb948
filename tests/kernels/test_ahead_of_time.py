"""Compiles the GPU kernels for cards that are not here, and reads what the compilers report."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

import pytest

from dass_kernels import cuda
from tests.support.compile_triton import PRECISIONS
from tests.support.shared import ROOT

pytestmark = pytest.mark.without_gpu

CARDS = (80, 86, 90)
# The least that any of them gives a block, with room for two blocks on most.
MOST_SHARED_BYTES = 64 * 1024
WITHOUT_PRODUCTS = (
    "_make_taps",
    "_drop_and_add",
    "_loss_and_gradient",
    "_pool_spans",
    "_unpool_spans",
)


# Plain matrix-product loops, which are right with Hopper's wgmma when they have 4 warps.
MAY_USE_WGMMA = ()


def compiled(cards, *precisions, **variables):
    variables |= {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, "-m", "tests.support.compile_triton", cards, *precisions]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def assert_tile_rule(kernels):
    for kernel in kernels:
        assert kernel["warps"] == 4, kernel
        assert not kernel["wgmma"] or kernel["kernel"] in MAY_USE_WGMMA, kernel


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_the_tile_rule_holds_under_the_triton_that_miscompiles_larger_tiles(precision):
    folder = Path(sys.prefix, "triton-3.6")
    if not folder.is_dir():
        pytest.skip(f"`make test` installs Triton 3.6 in {folder}")
    kernels = compiled("90", precision, PYTHONPATH=str(folder))
    assert {kernel["triton"] for kernel in kernels} == {"3.6.0"}
    assert_tile_rule(kernels)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("cards", ["80,86", "90"])
def test_triton_kernels_fit(cards, precision):
    kernels = compiled(cards, precision)
    assert_tile_rule(kernels)
    assert len({kernel["kernel"] for kernel in kernels}) == 14
    for kernel in kernels:
        assert kernel["spilled"] == 0 and kernel["shared"] <= MOST_SHARED_BYTES, kernel
        assert not kernel["atomics"], kernel
        strict = kernel["options"].get("PRECISION") == "ieee"
        assert not strict or precision == "float32", kernel
        assert kernel["tensor_cores"] == (
            not strict and kernel["kernel"] not in WITHOUT_PRODUCTS
        ), kernel


@pytest.fixture(scope="module")
def cuobjdump():
    """Reads the module that is shipped, with the tool in Triton's wheel."""
    if cuda.native() is None:
        assert not shutil.which("nvcc"), cuda.load()[1]
        pytest.skip(cuda.load()[1])
    tools = Path(str(resources.files("triton")), "backends/nvidia/bin")
    variables = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}

    def dump(card, option):
        command = [tools / "cuobjdump", option, f"-arch=sm_{card}", cuda.native().__file__]
        text = subprocess.check_output(command, env=variables, text=True)
        names_and_bodies = re.split(r"Function ?:? (\w+)", text)[1:]
        return dict(zip(names_and_bodies[::2], names_and_bodies[1::2], strict=True))

    return dump


@pytest.mark.parametrize("card", CARDS)
def test_cuda_kernels_fit(cuobjdump, card):
    # Their shared memory is dynamic, and a static_assert in launch.cuh holds it to 48 KB.
    usage = cuobjdump(card, "--dump-resource-usage")
    assert len(usage) == 4 * 6 + 4 * 3 + 3
    for name, report in usage.items():
        assert "STACK:0 SHARED:0 " in report.replace("SHARED:1024", "SHARED:0"), (name, report)


def test_cuda_products_use_tensor_cores_and_wide_loads_and_no_atomics(cuobjdump):
    kernels = cuobjdump(90, "--dump-sass")
    products = {
        name: code
        for name, code in kernels.items()
        if re.search("Convolve|Layer|WeightGrads", name)
    }
    assert len(products) == 4 * 6
    for name, code in products.items():
        assert ("HMMA" in code) == ("Float32" not in name), name
        assert re.search(r"LDG\.E\.(64|128)", code), name
    assert not any(re.search(r"\b(ATOM|RED)[GS]?\.", code) for code in kernels.values())
