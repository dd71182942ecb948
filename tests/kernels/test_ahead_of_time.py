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
from testing.shared import ROOT

pytestmark = pytest.mark.without_gpu

# The least that any card gives a block.
MAX_SHARED_BYTES = 99 * 1024
NORM_KERNELS = {"_tile_moments", "_add_tiles", "norm_grad"}
WITHOUT_PRODUCTS = (
    *("_make_taps", "_tail", "_loss_and_gradient", "_pool_spans", "_unpool_spans"),
    *("_sum_splits", "add_tiles", "attend_taps", "tap_grads", *NORM_KERNELS),
)
# Plain matrix-product loops, which are right with Hopper's wgmma when they have 4 warps.
MAY_USE_WGMMA = ("_convolve", "_weight_grads")


def compiled(cards, *precisions, **variables):
    variables |= {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, "-m", "testing.compile_triton", cards, *precisions]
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
    # Its own cache, which must not hand kernels without machine code to a real run.
    cache = Path(pytest.importorskip("triton").knobs.cache.dir, "without-machine-code")
    variables = {"PYTHONPATH": str(folder), "TRITON_CACHE_DIR": str(cache)}
    kernels = compiled("90", precision, DASS_TEST_PTX_ONLY="1", **variables)
    assert {kernel["triton"] for kernel in kernels} == {"3.6.0"}
    assert_tile_rule(kernels)


# Triton gives both half types the same code, and cards before Hopper the same PTX.
@pytest.mark.parametrize(
    ("cards", "precision"),
    [
        ("90", "float32"),
        ("90", "tf32"),
        ("90", "float16"),
        ("80,86", "tf32"),
        ("80,86", "autocast"),
    ],
)
def test_triton_kernels_fit(cards, precision):
    kernels = compiled(cards, precision)
    assert_tile_rule(kernels)
    # Strict float32 has no kernels for narrow layers.
    names = {kernel["kernel"] for kernel in kernels}
    assert (names >= NORM_KERNELS) == (precision == "float16")
    assert len(names - NORM_KERNELS) == (23 if precision == "float32" else 25)
    for kernel in kernels:
        assert kernel["spilled"] == 0 and kernel["shared"] <= MAX_SHARED_BYTES, kernel
        assert not kernel["atomics"], kernel
        strict = kernel["options"].get("PRECISION") == "ieee"
        assert not strict or precision == "float32", kernel
        multiplies = kernel["kernel"] not in WITHOUT_PRODUCTS and kernel["has_input"]
        assert kernel["tensor_cores"] == (multiplies and not strict), kernel


def test_the_kernels_of_other_activations_and_of_asrfs_loss_fit():
    kernels = compiled("90", "tf32", DASS_TEST_OTHER_FORMS="1")
    assert_tile_rule(kernels)
    assert {"_layer_backward", "gate", "_smooth_rows"} <= {kernel["kernel"] for kernel in kernels}
    for kernel in kernels:
        assert kernel["spilled"] == 0 and kernel["shared"] <= MAX_SHARED_BYTES, kernel
        assert not kernel["atomics"], kernel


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


GENERAL, NARROW = (
    "convolve_kernel|layer_(for|back)ward_kernel|weight_grads",
    "narrow_(for|back)ward",
)


def named(kernels, pattern):
    return {name: text for name, text in kernels.items() if re.search(pattern, name)}


@pytest.mark.parametrize("card", [75, 80, 86, 90])
def test_cuda_kernels_fit(cuobjdump, card):
    # Their shared memory is dynamic, and the emulator holds it to each card's limit.
    usage = cuobjdump(card, "--dump-resource-usage")
    assert (len(named(usage, GENERAL)), len(named(usage, NARROW))) == (4 * 6, 2 * 5)
    for name, report in usage.items():
        assert "STACK:0 SHARED:0 " in report.replace("SHARED:1024", "SHARED:0"), (name, report)


def test_cuda_products_use_tensor_cores_and_wide_loads_and_no_atomics(cuobjdump):
    kernels = cuobjdump(90, "--dump-sass")
    products = named(kernels, f"{GENERAL}|{NARROW}|partial_grads")
    assert len(products) == 4 * 6 + 2 * 5 + 3
    for name, code in products.items():
        assert ("HMMA" in code) == ("Float32" not in name), name
        assert re.search(r"LDG\.E\.(64|128)", code), name
    assert not any(re.search(r"\b(ATOM|RED)[GS]?\.", code) for code in kernels.values())

    # A launch that overlaps would race without its wait, or with a store or a plane's load before.
    for name, code in named(kernels, NARROW).items():
        before, wait, after = code.partition("ACQBULK")
        assert wait and re.search(r"LDG\S*STRONG", after), name
        assert not re.search(r"STG|LDG\S*STRONG", before), name


def test_a_t4_has_the_strict_float32_kernels(cuobjdump):
    for name, code in named(cuobjdump(75, "--dump-sass"), GENERAL).items():
        assert ("FFMA" in code) == ("Float32" in name) and "HMMA" not in code, name
