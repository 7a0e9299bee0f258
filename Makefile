# Each target sets up what it needs in a virtual environment. `make gpu` alone uses the Python at
# hand, and downloads nothing.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench gpu clean

demo: $(VENV)/has-core
	$(BIN)/python -m gpuelm demo

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-bench
	$(BIN)/python -m bench $(ARGS)

gpu:
	GPUELM_REQUIRE_CUDA=1 $(PYTHON) -m gpuelm check
	GPUELM_REQUIRE_CUDA=1 $(PYTHON) -m pytest -m gpu -q --continue-on-collection-errors
	GPUELM_REQUIRE_CUDA=1 $(PYTHON) -m bench gpu

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
