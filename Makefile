PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(VENV) --compile-bytecode
# JAX reaches a GPU only through its plugin.
JAX_GPU := $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),"jax[cuda13]")

.PHONY: demo test test-all lint bench

demo: $(VENV)/installed
	$(BIN)/python -m torch_rope check
	$(BIN)/python -m jax_rope check

test: $(VENV)/installed
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(OPTIONS)

test-all: $(VENV)/installed
	VENV=$(VENV) bash .ci/all

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed
	$(INSTALL) liger-kernel diffusers
	$(INSTALL) --no-deps transformer-engine
	$(BIN)/python -m benchmarks

$(VENV)/installed: pyproject.toml .ci/tested.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) --editable ".[torch,jax,dev]" --requirements .ci/tested.txt $(JAX_GPU)
	touch $@
