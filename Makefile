PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint format benchmark

demo: $(VENV)/.train
	$(BIN)/mapl-flow demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

benchmark: $(VENV)/.train
	$(BIN)/python benchmarks/training_step.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each stamp is named after the extra that it installs.
$(VENV)/.train $(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[$(subst .,,$(@F))]"
	touch $@
