"""Builds dass_kernels._cpu with ninja. The rest of the package is described in pyproject.toml."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
COMMON_SOURCES = ["csrc/bindings/cpu.cpp", "csrc/cpu/pool.cpp"]
KERNEL_SOURCES = sorted({p.as_posix() for p in Path("csrc/cpu").glob("*.cpp")} - {*COMMON_SOURCES})
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-Wall"]
# Oldest first. Of a standard-library function that several objects hold, the linker keeps the
# first copy, so code for an old CPU never calls one compiled for a newer CPU.
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"]


class BuildError(Exception):
    pass


def run(command: list[str], folder: Path, source: str | None = None) -> None:
    result = subprocess.run(command, cwd=folder, input=source, capture_output=True, text=True)
    output = result.stdout + result.stderr
    if result.returncode != 0:
        errors = [line for line in output.splitlines() if "error" in line]
        summary = errors[0] if errors else f"{command[0]} exited with {result.returncode}"
        raise BuildError(f"{summary}\n{output}")
    print(output, end="")


def find_compiler() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise BuildError(f"no C++ compiler was found (looked for '{compiler[0]}')")
    return compiler


def openmp_flags(compiler: list[str], folder: Path) -> list[str]:
    probe = "#include <omp.h>\nint main() { return omp_get_max_threads() < 1; }\n"
    try:
        run([*compiler, "-fopenmp", "-x", "c++", "-", "-o", "openmp_probe"], folder, probe)
    except BuildError:
        return ["-Wno-unknown-pragmas"]
    return ["-fopenmp"]


def ninja_command(words: list[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def ninja_path(source: str) -> str:
    return str(ROOT / source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def build_module(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    compiler = find_compiler()
    command = [
        *compiler,
        *FLAGS,
        *openmp_flags(compiler, folder),
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    objects = [(f"{Path(source).stem}.o", source, includes) for source in COMMON_SOURCES]
    for isa, flags in INSTRUCTION_SETS.items():
        objects += [
            (f"{Path(source).stem}.{isa}.o", source, [f"-DDASS_ISA={isa}", *flags])
            for source in KERNEL_SOURCES
        ]
    link = [*command, "-shared"]
    if sys.platform == "darwin":
        link += ["-undefined", "dynamic_lookup"]
    lines = [
        "rule compile",
        f"  command = {ninja_command(command)} $flags -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "  description = compile $out",
        "rule link",
        f"  command = {ninja_command(link)} $in -o $out",
        "  description = link $out",
        f"build module.so: link {' '.join(name for name, _, _ in objects)}",
    ]
    for name, source, flags in objects:
        lines.append(f"build {name}: compile {ninja_path(source)}")
        lines.append(f"  flags = {ninja_command(flags)}")
    (folder / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
    run([os.path.join(ninja.BIN_DIR, "ninja")], folder)
    return folder / "module.so"


class NinjaBuild(build_ext):
    """A failed build leaves its reason in the package, which then runs on plain PyTorch."""

    def build_extension(self, ext: Extension) -> None:
        module = Path(self.get_ext_fullpath(ext.name))
        folders = {module.parent}
        if self.editable_mode:
            folders.add(ROOT / "dass_kernels")
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / module.name).unlink(missing_ok=True)
            (folder / "_cpu_build_error.txt").unlink(missing_ok=True)
        try:
            shutil.copy(build_module(Path(self.build_temp).resolve()), module)
        except BuildError as error:
            if os.environ.get("DASS_REQUIRE_CPU") == "1":
                raise
            self.warn(f"the CPU kernels were not built, so DASS will be slow: {error}")
            for folder in folders:
                (folder / "_cpu_build_error.txt").write_text(str(error), encoding="utf-8")


setup(
    ext_modules=[
        Extension(
            "dass_kernels._cpu",
            sources=COMMON_SOURCES + KERNEL_SOURCES,
            depends=sorted(path.as_posix() for path in Path("csrc").rglob("*.h")),
            optional=True,
        )
    ],
    cmdclass={"build_ext": NinjaBuild},
)
