PYTHON ?= python3
# The version that the tests and figures are from. Any from 2.11 works.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Few of the installed modules are ever imported, so pip compiles none, and Python must keep the
# bytecode of those that it imports.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
OLDEST_TESTS ?= golden or first_use or half_precision or opcheck or in_one_graph or export or 90-tf32 or test_stage

# A worker for each core, so no worker's threads may spin.
SHARED_CORES := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
WORKERS := -n auto --maxprocesses 8 --dist worksteal

.PHONY: dev demo test test-oldest lint benchmark accuracy gpu-check

dev: .venv/.dev

demo: .venv/.installed
	$(BIN)/dass demo

test: .venv/.dev .venv/triton-3.6
	$(SHARED_CORES) $(BIN)/python -m pytest $(WORKERS)

# The compiled modules link no torch, so those that .venv built in the checkout serve here too.
test-oldest: .venv/.dev .venv-oldest/.dev
	$(SHARED_CORES) .venv-oldest/bin/python -m pytest $(WORKERS) tests/kernels -k '$(OLDEST_TESTS)'

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Rewrites this instruction set's tables in docs/performance.md.
benchmark: .venv/.dev
	mkdir -p build
	$(BIN)/python -m pytest benchmarks/ --benchmark --benchmark-json=build/benchmark.json
	$(BIN)/python -m benchmarks.page build/benchmark.json
	$(BIN)/python -m benchmarks.interfaces

# Trains the runs of docs/accuracy.md in build/accuracy, and rewrites its tables.
accuracy: .venv/.dev
	$(BIN)/python -m benchmarks.accuracy '$(DATA)'

# Uses the Python that has the GPU's torch, and no network. REHEARSE=1 tries it without a GPU.
gpu-check:
	PYTHON=$(PYTHON) benchmarks/gpu_check.sh

.venv/.torch:
	$(PYTHON) -m venv .venv
	$(INSTALL) '$(TORCH)'
	touch $@

.venv/.installed: .venv/.torch pyproject.toml setup.py $(wildcard csrc/*/*)
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.torch pyproject.toml setup.py $(wildcard csrc/*/*)
	DASS_CPU=1 $(INSTALL) --editable '.[dev]'
	touch $@ .venv/.installed

# The oldest supported Triton, which the tests compile the kernels with too.
.venv/triton-3.6: | .venv/.dev
	$(INSTALL) --no-deps --target $@ triton==3.6.0

.venv-oldest/.dev: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet torch==2.11.0 triton==3.6.0 numpy filelock hypothesis \
		pybind11 pydantic pytest pytest-xdist rich safetensors typer
	touch $@
