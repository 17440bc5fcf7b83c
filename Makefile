PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

GPU_VENV ?= .venv-gpu
ARCH ?= sm_90

.PHONY: demo test lint families gpu-check gpu-pack

demo: $(INSTALLED)
	$(BIN)/infopt compile HuggingFaceTB/SmolLM2-135M-Instruct -o demo --force
	$(BIN)/infopt run demo "Why is the sky blue?"

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy infopt passes backends

families: $(INSTALLED)
	$(BIN)/python benchmarks/families.py docs/families.md

gpu-check: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/python -m pytest -m gpu tests/backends
	$(GPU_VENV)/bin/python benchmarks/gpu.py

# For a GPU machine that has only Python and torch. Copy the folder there, and run `python3 gpu-pack/check`.
gpu-pack: $(INSTALLED)
	rm -rf gpu-pack
	$(BIN)/python -m benchmarks.gpu_check.pack gpu-pack --arch $(ARCH) --tune

# Its own environment, since the CPU and GPU builds of ONNX Runtime overwrite each other.
$(GPU_VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[gpu]' hypothesis pytest
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[cpu,audio,eval,ray,dev]'
	touch $@
