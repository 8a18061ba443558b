# `make run` and `make test` set up all that they need, in .venv and .venv-oldest.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
OLD := .venv-oldest/bin
PIP := -m pip install --quiet

# Small networks gain nothing from threads, and the tests already run in parallel.
export OMP_NUM_THREADS := 1

.PHONY: run test test-oldest lint docs clean

run: .venv/core
	$(BIN)/python examples/safe_point_circle.py

test: .venv/dev
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

# SB3 2.2.1 and Gymnasium 0.29, beside the real `imitation`.
test-oldest: .venv-oldest/ready
	$(OLD)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal -m short tests/contract
	$(OLD)/python -m pytest tests/demos/test_real_imitation.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev
	$(BIN)/sphinx-build -W --keep-going -q docs docs/_build

clean:
	rm -rf .venv .venv-oldest docs/_build build *.egg-info

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) $(TORCH)
	$(BIN)/python $(PIP) --editable . matplotlib
	touch $@

.venv/dev: .venv/core
	$(BIN)/python $(PIP) --editable ".[dev]"
	touch $@

.venv-oldest/ready: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	$(OLD)/python $(PIP) $(TORCH)
	$(OLD)/python $(PIP) --editable ".[imitation]" pytest pytest-xdist hypothesis
	touch $@
