# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
# A GPU needs nvcc once, to build the core.
EXTRAS := dev$(if $(shell command -v nvidia-smi),$(shell echo ,nvcc))

.PHONY: demo test lint

demo: .venv/ready
	$(BIN)/gemcut generate HuggingFaceTB/SmolLM2-135M-Instruct --format int4 --prompt "Why is the sky blue?"

test: .venv/ready
	$(BIN)/python -m pytest

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find src/gemcut/kernels -name '*.cu' -o -name '*.cuh' -o -name '*.h' | xargs $(BIN)/clang-format --dry-run --Werror

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
