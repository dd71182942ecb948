"""What an install holds and needs. One that goes wrong must compute, and say why it is slow."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from dass_kernels import cpu
from testing.shared import ROOT

COMPUTE = "import torch, dass_kernels as dk; print(dk.ltam(torch.ones(1, 1, 1), 1).item())"
LIBRARIES = os.pathsep.join(path for path in sys.path if path.endswith("-packages"))


@pytest.fixture
def checkout(tmp_path):
    leave_out = shutil.ignore_patterns("*.so", "__pycache__", "*_build_error.txt", "stored_*")
    for folder in ("csrc", "dass", "dass_kernels", "testing", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / "checkout" / folder, ignore=leave_out)
    for file in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, tmp_path / "checkout")
    return tmp_path / "checkout"


def build(checkout, kind, **variables):
    script = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    return subprocess.run(
        [sys.executable, "-c", script],
        cwd=checkout,
        env=os.environ | {"DASS_CPU": "", "DASS_CUDA": "0"} | variables,
        capture_output=True,
        text=True,
    )


def run_from(folder, script, libraries=LIBRARIES):
    """-S keeps an editable install of this checkout from supplying the compiled module."""
    result = subprocess.run(
        [sys.executable, "-S", "-c", script],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": libraries},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("/no/such/c++", "no C++ compiler was found"), ("false", "exited with 1")],
)
def test_a_wheel_built_without_a_working_compiler(checkout, tmp_path, compiler, cause):
    assert build(checkout, "wheel", CXX=compiler).returncode == 0
    with zipfile.ZipFile(next((checkout / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    result = run_from(tmp_path / "installed", COMPUTE)
    assert result.stdout == "1.0\n"
    assert "SlowBackendWarning" in result.stderr and cause in result.stderr


def test_the_build_can_be_required(checkout):
    result = build(checkout, "wheel", CXX="/no/such/c++", DASS_CPU="1")
    assert result.returncode != 0 and "no C++ compiler was found" in result.stderr


@pytest.fixture
def broken_toolkit(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\necho 'error: unsupported GNU version'; exit 1\n")
    (tmp_path / "bin/nvcc").chmod(0o755)
    return tmp_path


@pytest.mark.parametrize(
    ("folder", "cause"), [("", "unsupported GNU version"), ("nowhere", "nvcc was not found")]
)
def test_a_failed_cuda_build_is_never_silent(checkout, broken_toolkit, tmp_path, folder, cause):
    variables = {"DASS_CPU": "0", "CUDA_HOME": str(broken_toolkit / folder)}
    required = build(checkout, "wheel", DASS_CUDA="1", **variables)
    assert required.returncode != 0 and cause in required.stderr
    optional = build(checkout, "wheel", DASS_CUDA="", **variables)
    assert optional.returncode == 0 and cause in optional.stderr
    with zipfile.ZipFile(next((checkout / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    info = run_from(tmp_path / "installed", "from dass.cli import main; main(['info'])")
    assert cause in " ".join(info.stdout.split())


def test_nvcc_is_given_the_chosen_compiler(checkout, broken_toolkit):
    script = (
        '#!/bin/sh\n[ "$1" = --list-gpu-code ] && exec echo sm_75 sm_90\necho "error: $@"; exit 1\n'
    )
    (broken_toolkit / "bin/nvcc").write_text(script)
    variables = {"DASS_CPU": "0", "DASS_CUDA": "1", "CUDA_HOME": str(broken_toolkit)}
    (broken_toolkit / "c++").symlink_to(shutil.which("true"))
    result = build(checkout, "wheel", CXX=f"env {broken_toolkit}/c++ -m64", **variables)
    cards = "-gencode=arch=compute_75,code=[sm_75] -gencode=arch=compute_90,code=[sm_90,compute_90]"
    assert f"error: -ccbin={broken_toolkit}/c++ {cards}" in result.stderr
    result = build(checkout, "wheel", DASS_CUDA_CARDS="sm_90", **variables)
    assert "error: -gencode=arch=compute_90,code=[sm_90] " in result.stderr
    result = build(checkout, "wheel", DASS_CUDA_CARDS="h100", **variables)
    assert "may list sm_75, sm_90, compute_90, but not h100" in result.stderr


def test_a_broken_extension_and_no_triton(checkout):
    module = checkout / "dass_kernels" / f"_cpu{sysconfig.get_config_var('EXT_SUFFIX')}"
    module.write_bytes(b"not a library")
    result = run_from(checkout, f"import sys; sys.modules['triton'] = None; {COMPUTE}")
    assert result.stdout == "1.0\n"
    assert "failed to load" in result.stderr


def test_the_source_archive_has_every_source_file_and_no_tests(checkout):
    assert build(checkout, "sdist").returncode == 0
    with tarfile.open(next((checkout / "dist").glob("*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {p.relative_to(ROOT).as_posix() for p in (ROOT / "csrc").rglob("*.*")} <= names
    assert not {"testing", "tests"} & {name.partition("/")[0] for name in names}


def link_with_requirements(name, site):
    """Makes an installed package and those that it requires, except Triton, importable in site."""
    package = metadata.distribution(name)
    for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (site / top).is_symlink():
            (site / top).symlink_to(package.locate_file(top))
    for needed in map(Requirement, package.requires or ()):
        if needed.name != "triton" and (not needed.marker or needed.marker.evaluate({"extra": ""})):
            link_with_requirements(needed.name, site)


BESIDE_TORCH_ALONE = """
import copy, importlib.util, os, torch, dass_kernels as dk
from convolutional import MSTCN

assert not any(map(importlib.util.find_spec, ["numpy", "triton", "pydantic", "rich"]))
assert dk.cpu.native.__file__.startswith(os.environ["PYTHONPATH"])
torch.manual_seed(0)
x, mask = torch.randn(1, 5, 40, requires_grad=True), torch.ones(1, 4, 40)
original = MSTCN(stages=1, depth=2).eval()
model = copy.deepcopy(original)
assert dk.accelerate(model).accelerated

def results(backend, model):
    with dk.backend(backend):
        y = dk.ltam(model(x, mask)[0], 5)
        return y, torch.autograd.grad(y.square().mean(), [x, *model.parameters()])

fused, plain = results("cpu", model), results("reference", original)
torch.testing.assert_close(fused, plain, rtol=1e-4, atol=1e-4)
"""


def test_an_install_without_dependencies_gives_kernels_that_work_beside_torch(checkout, tmp_path):
    # This compiler's output is the module that is already built, which saves minutes.
    compiler, site = tmp_path / "c++", tmp_path / "site"
    compiler.write_text(f'#!/bin/sh\nfor last; do :; done\nln -s "{cpu.native.__file__}" "$last"\n')
    compiler.chmod(0o755)
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, checkout],
        env=os.environ | {"CXX": str(compiler), "DASS_CPU": "1", "DASS_CUDA": "0"},
        check=True,
    )
    installed = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert installed == {"bin", "dass", "dass_kernels"}

    link_with_requirements("torch", site)
    shutil.copy(ROOT / "testing/hosts/convolutional.py", tmp_path)
    assert "SlowBackendWarning" not in run_from(tmp_path, BESIDE_TORCH_ALONE, str(site)).stderr


def test_triton_and_onnx_are_optional():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    required = {Requirement(line).name for line in project["dependencies"]}
    export = {Requirement(line).name for line in project["optional-dependencies"]["export"]}
    assert export == {"onnx", "onnxruntime", "onnxscript"} and not required & {"triton", *export}


def test_the_kernels_need_only_torch_and_scoring_needs_no_torch():
    others = "{'dass', 'typer', 'rich', 'safetensors', 'matplotlib', 'triton'}"
    run_from(ROOT, f"import sys, dass_kernels; assert not {others} & set(sys.modules)")
    run_from(ROOT, "import sys, dass.cli; assert not {'torch', 'matplotlib'} & set(sys.modules)")
