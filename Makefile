# Each target sets up what it needs in a virtual environment. `make gpu` alone uses the Python at
# hand, and downloads nothing.
PYTHON ?= python3
VENV ?= .venv
GPU_TEST_SECONDS ?= 190
BIN := $(VENV)/bin
# Installing compiles the CPU kernels.
INSTALLED := pyproject.toml setup.py $(wildcard kernels/cpu/*.[ch])

.PHONY: demo test test-long lint bench gpu clean

demo: $(VENV)/has-core
	$(BIN)/python -m gpuelm demo

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m "not long" $(ARGS)

test-long: $(VENV)/has-test-long
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m long $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-bench
	$(BIN)/python -m bench $(ARGS)

# Each step runs whatever became of the one before. Their limits add up to 8 minutes.
gpu: export GPUELM_REQUIRE_CUDA = 1
gpu:
	status=0; \
	timeout -s INT 40 $(PYTHON) -m gpuelm check || status=1; \
	timeout -s INT $(GPU_TEST_SECONDS) $(PYTHON) -m pytest -m gpu -q \
		--continue-on-collection-errors || status=1; \
	timeout -s INT 250 $(PYTHON) -m bench gpu || status=1; \
	exit $$status

clean:
	rm -rf $(VENV) build dist *.egg-info kernels/cpu/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: $(INSTALLED) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/has-%: $(INSTALLED) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
