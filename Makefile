# Each target sets up what it needs in .venv. Only Python 3.11 or later and make must be there.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo setup test lint

demo: $(VENV)/.base
	$(BIN)/tracer demo

setup: $(VENV)/.dev $(VENV)/.vulkan

test: setup
	PATH="$$PATH:$(abspath $(VENV))/llama/bin" $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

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
	$(INSTALL) --editable ".[dev,torch,hf,gguf,audio,dask,openvino,qnn,webgpu]"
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
