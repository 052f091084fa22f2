PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder \
	--quiet --durations=30

# pip compiles nothing ahead, so without saved bytecode every process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint release-check

demo: $(VENV)/.installed
	$(BIN)/turnout generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Why is the sky blue?"

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not exhaustive"

test-all: $(VENV)/.installed-dev
	$(PYTEST)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

release-check:
	PYTHON=$(PYTHON) .ci/release

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	touch $@
