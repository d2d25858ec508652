PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# JAX reaches a GPU only through its plugin.
JAX_GPU := $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),"jax[cuda13]")

.PHONY: demo test lint bench

demo: $(VENV)/installed
	$(BIN)/python examples/quickstart.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -n auto --maxprocesses 8

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed
	$(BIN)/python -m pip install --quiet liger-kernel megatron-core
	$(BIN)/python -m benchmarks

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[torch,jax,dev]" $(JAX_GPU)
	touch $@
