# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
# A GPU needs nvcc once, to build the core.
EXTRAS := dev$(if $(shell command -v nvidia-smi),$(shell echo ,nvcc))

.PHONY: demo test lint wheel

demo: .venv/ready
	$(BIN)/gemcut generate HuggingFaceTB/SmolLM2-135M-Instruct --format int4 --prompt "Why is the sky blue?"

test: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find src -name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -name '*.cpp' | xargs $(BIN)/clang-format --dry-run --Werror

wheel:
	PYTHON=$(PYTHON) tools/release.sh

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	$(BIN)/pip install --quiet --no-deps 'nvidia-cutlass==4.2.*' # only its headers are used
	touch $@
