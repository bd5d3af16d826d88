# Each target sets up what it needs in .venv. Only Python 3.11 or later and make must be there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint

demo: $(VENV)/.base
	$(BIN)/tracer demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

# The tested PyTorch goes in first; the extra's range would take the newest.
$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable ".[dev,torch,hf,dask,openvino,qnn]"
	@touch $@ $(VENV)/.base
