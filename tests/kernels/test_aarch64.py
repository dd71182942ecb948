"""The portable kernels under a cross-compiler. Nothing is run."""

import re
import shutil
import subprocess

import pytest

from testing.shared import ROOT

COMPILER = "aarch64-linux-gnu-g++"
pytestmark = pytest.mark.skipif(not shutil.which(COMPILER), reason=f"needs {COMPILER}")


@pytest.mark.parametrize("source", sorted(ROOT.glob("csrc/cpu/*.cpp")), ids=lambda path: path.stem)
def test_it_compiles_and_its_products_are_neon(source):
    flags = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fopenmp", "-Wall", "-Werror"]
    command = [COMPILER, *flags, "-DDASS_ISA=portable", "-S", source, "-o", "-"]
    assembly = subprocess.check_output(command, text=True)
    functions = re.findall(r"^([\w.]+):\n(.*?)^\t\.size", assembly, re.MULTILINE | re.DOTALL)
    assert functions
    products = [code for name, code in functions if "multiply_panelILi4E" in name]
    assert products or not re.search("conv|stack|attention|stream", source.stem)
    for code in products:
        # A whole tile of six rows by four vectors.
        assert len(re.findall(r"fmla\tv\d+\.4s", code)) >= 24
