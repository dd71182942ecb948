PYTHON ?= python3
# The version that the tests and figures are from. Any from 2.11 works.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/.installed
	$(BIN)/dass demo

test: .venv/.dev
	$(BIN)/python -m pytest

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmark: .venv/.dev
	$(BIN)/python -m pytest benchmarks/ --benchmark

.venv/.torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	touch $@

.venv/.installed: .venv/.torch pyproject.toml setup.py $(wildcard csrc/*/*)
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.torch pyproject.toml setup.py $(wildcard csrc/*/*)
	DASS_CPU=1 $(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.installed
