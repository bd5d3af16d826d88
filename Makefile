# Each target sets up what it needs in .venv. Only Python 3.11 or later and make must be there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
FLOORS := $(VENV)/floors
FLOOR_EXTRAS := torch,hf,gguf,audio,qnn,webgpu,litert
MAIN_JOBS := tests/test_docs.py tests/tracer/data tests/tracer/planning/test_standing.py \
	tests/tracer/backends/torch/test_checkpoints.py tests/tracer/backends/hf/test_as_shipped.py

.PHONY: demo setup test lint floors

demo: $(VENV)/.base
	$(BIN)/tracer demo

setup: $(VENV)/.dev $(VENV)/.vulkan

test: setup
	PATH="$$PATH:$(abspath $(VENV))/llama/bin" $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Runs the main jobs on the oldest versions that pyproject.toml allows. PyTorch alone stays at the tested one.
floors: $(VENV)/.llama
	$(PYTHON) -m venv --clear $(FLOORS)
	$(PYTHON) tests/support/floors.py > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install --quiet torch==2.13.0
	$(FLOORS)/bin/pip install --quiet --constraint $(FLOORS)/floors.txt pytest pytest-xdist hypothesis torchao \
		--editable ".[$(FLOOR_EXTRAS)]"
	PATH="$$PATH:$(abspath $(VENV))/llama/bin" $(FLOORS)/bin/python -m pytest --numprocesses 2 $(MAIN_JOBS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

# The tested PyTorch goes in first; the extra's range would take the newest.
$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable ".[dev,torch,hf,gguf,litert,audio,dask,openvino,qnn,webgpu]"
	@touch $@ $(VENV)/.base

# The tested llama.cpp, unless there is one on the PATH.
$(VENV)/.llama: | $(BIN)/pip
	@if command -v llama-quantize >/dev/null; then :; \
	elif command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(abspath $(VENV))/llama" --override-channels --channel conda-forge \
			"llama.cpp=9222=cpu*" && touch $@; \
	else echo "Neither llama.cpp nor micromamba is on the PATH, so the tests that need llama.cpp will be skipped."; fi

# A software Vulkan driver, on which WebGPU runs without a GPU. It waits for llama.cpp, as micromamba has one lock.
$(VENV)/.vulkan: | $(VENV)/.llama
	@if [ "$$(uname)" != Linux ]; then :; \
	elif command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(abspath $(VENV))/vulkan" --override-channels --channel conda-forge \
			mesa-lavapipe libvulkan-loader && touch $@; \
	else echo "micromamba is not on the PATH, so the tests on WebGPU need a Vulkan driver of this system's."; fi
