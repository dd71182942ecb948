"""Builds the two compiled modules with ninja. The rest of the package is in pyproject.toml.

DASS_CPU and DASS_CUDA each require (1) or skip (0) a module. Otherwise one that cannot be built
leaves its reason in the package, which reports it when that module is first wanted.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-Wall"]
# The bindings do no arithmetic, so optimising them fully would only lengthen the install.
BINDING_FLAGS = ["-O1", f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
# Oldest first. Of a standard-library function that several objects hold, the linker keeps the
# first copy, so code for an old CPU never calls one compiled for a newer CPU.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"]
# By the virtual architecture that they are compiled from, since each of those costs a pass. Code
# for sm_75 has no tensor-core kernels, and only that from compute_90 may overlap its launches.
# Later cards compile the last PTX when they load it.
CARDS = {
    "compute_75": ["sm_75"],
    "compute_80": ["sm_80", "sm_86"],
    "compute_90": ["sm_90", "sm_100", "sm_120", "compute_90"],
}


class BuildError(Exception):
    pass


class Plan(NamedTuple):
    objects: list[tuple[str, str, list[str]]]  # name, source, compiler command
    link: list[str]


def files(pattern: str) -> list[str]:
    return sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob(pattern))


def run(command: list[str], folder: Path, source: str | None = None) -> str:
    result = subprocess.run(command, cwd=folder, input=source, capture_output=True, text=True)
    output = result.stdout + result.stderr
    if result.returncode != 0:
        errors = [line for line in output.splitlines() if "error" in line or "fatal" in line]
        summary = errors[0] if errors else f"{command[0]} exited with {result.returncode}"
        raise BuildError(f"{summary}\n{output}")
    return output


def find_compiler() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise BuildError(f"no C++ compiler was found (looked for '{compiler[0]}')")
    return [*compiler, *FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]


def plan_cpu(folder: Path) -> Plan:
    compiler = find_compiler()
    probe = "#include <omp.h>\nint main() { return omp_get_max_threads() < 1; }\n"
    try:
        run([*compiler, "-fopenmp", "-x", "c++", "-", "-o", "openmp_probe"], folder, probe)
        compiler.append("-fopenmp")
    except BuildError:
        compiler.append("-Wno-unknown-pragmas")
    objects = [
        ("bindings", "csrc/bindings/cpu.cpp", [*compiler, *BINDING_FLAGS]),
        ("pool", "csrc/cpu/pool.cpp", compiler),
    ]
    for isa, flags in INSTRUCTION_SETS.items():
        objects += [
            (f"{Path(source).stem}.{isa}", source, [*compiler, f"-DDASS_ISA={isa}", *flags])
            for source in files("csrc/cpu/*.cpp")
            if Path(source).stem != "pool"
        ]
    lookup = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    return Plan(objects, [*compiler, "-shared", *lookup])


def plan_cuda(folder: Path) -> Plan:
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    found = next(filter(None, map(shutil.which, places)), None)
    if found is None:
        raise BuildError(f"nvcc was not found (looked for {' and '.join(places)})")
    known = run([found, "--list-gpu-code"], folder).split()
    known += [card.replace("sm", "compute") for card in known]
    # The compiler itself, where $CXX also has a launcher before it or flags after it.
    host = [word for word in shlex.split(os.environ.get("CXX", "")) if shutil.which(word)][-1:]
    nvcc = [found, *(f"-ccbin={compiler}" for compiler in host)]
    if wanted := os.environ.get("DASS_CUDA_CARDS", "").replace(",", " ").split():
        usable = [card for cards in CARDS.values() for card in cards if card in known]
        if odd := [card for card in wanted if card not in usable]:
            raise BuildError(f"DASS_CUDA_CARDS may list {', '.join(usable)}, but not {odd[0]}")
        known = wanted
    for virtual, cards in CARDS.items():
        if targets := ",".join(card for card in cards if card in known):
            nvcc.append(f"-gencode=arch={virtual},code=[{targets}]")
    flags = ["-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    objects = [("bindings", "csrc/bindings/cuda.cpp", [*find_compiler(), *BINDING_FLAGS])]
    objects += [(Path(source).stem, source, nvcc + flags) for source in files("csrc/cuda/*.cu")]
    return Plan(objects, [*nvcc, "-shared", "--cudart=static"])


def build(plan: Plan, folder: Path) -> Path:
    def command(words: list[str]) -> str:
        return shlex.join(words).replace("$", "$$")

    lines = [
        "rule compile",
        "  command = $compiler -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "  description = compile $out",
        "rule link",
        f"  command = {command(plan.link)} $in -o $out",
        "  description = link $out",
        f"build module.so: link {' '.join(f'{name}.o' for name, _, _ in plan.objects)}",
    ]
    for name, source, compiler in plan.objects:
        path = str(ROOT / source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
        lines += [f"build {name}.o: compile {path}", f"  compiler = {command(compiler)}"]
    (folder / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(run([os.path.join(ninja.BIN_DIR, "ninja")], folder), end="")
    return folder / "module.so"


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        for name, make_plan in (("cpu", plan_cpu), ("cuda", plan_cuda)):
            module = Path(self.get_ext_fullpath(f"dass_kernels._{name}"))
            logs = [module.with_name(f"_{name}_build_error.txt")]
            if self.editable_mode:
                logs.append(ROOT / "dass_kernels" / logs[0].name)
            for log in logs:
                log.parent.mkdir(parents=True, exist_ok=True)
                log.unlink(missing_ok=True)
                log.with_name(module.name).unlink(missing_ok=True)

            variable = f"DASS_{name.upper()}"
            wish = os.environ.get(variable, "")
            if wish not in ("", "0", "1"):
                raise BuildError(f"{variable} must be 1 (require) or 0 (skip), not {wish!r}")
            folder = Path(self.build_temp, name).resolve()
            folder.mkdir(parents=True, exist_ok=True)
            try:
                if wish == "0":
                    raise BuildError(f"{variable}=0 was set")
                shutil.copy(build(make_plan(folder), folder), module)
            except BuildError as error:
                if wish == "1":
                    raise
                self.warn(f"the {name.upper()} kernels were not built: {error}")
                for log in logs:
                    log.write_text(str(error), encoding="utf-8")


setup(
    ext_modules=[
        Extension(
            f"dass_kernels._{name}",
            sources=[f"csrc/bindings/{name}.cpp"],
            depends=files(f"csrc/{name}/*"),
            optional=True,
        )
        for name in ("cpu", "cuda")
    ],
    cmdclass={"build_ext": NinjaBuild},
)
