# `make run` and `make test` set up all that they need, in .venv. The older stacks get folders beside it.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
OLD := .venv-oldest/bin
LOW := .venv-lowest/bin
PIP := -m pip install --quiet

# Small networks gain nothing from threads, and the tests already run in parallel.
export OMP_NUM_THREADS := 1

.PHONY: run test test-oldest test-lowest test-extras lint docs clean

run: .venv/core
	$(BIN)/python examples/certified_policy.py

test: .venv/dev
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

# SB3 2.2.1 and Gymnasium 0.29, beside the real `imitation`.
test-oldest: .venv-oldest/ready
	$(OLD)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal -m short tests/contract
	$(OLD)/python -m pytest tests/demos/test_real_imitation.py

# Every dependency at its lower bound, torch included.
test-lowest: .venv-lowest/ready
	$(LOW)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal -m short tests/contract

# Each extra alone, from a wheel, at the newest versions and at its lower bounds.
test-extras: .venv/uv
	PATH="$(CURDIR)/$(BIN):$$PATH" TORCH="$(TORCH)" .ci/extras

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev
	$(BIN)/sphinx-build -W --keep-going -q docs docs/_build

clean:
	rm -rf .venv .venv-oldest .venv-lowest docs/_build build *.egg-info

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) $(TORCH)
	$(BIN)/python $(PIP) --editable ".[onnx]" matplotlib
	touch $@

.venv/dev: .venv/core
	$(BIN)/python $(PIP) --editable ".[dev]"
	touch $@

# uv installs the further environments several times faster than pip.
.venv/uv: .venv/core
	$(BIN)/python $(PIP) uv
	touch $@

.venv-lowest/ready: .venv/uv
	$(PYTHON) -m venv --clear --without-pip .venv-lowest
	sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml > .venv-lowest/pins.txt
	$(BIN)/uv pip install --quiet --python $(LOW)/python -r .venv-lowest/pins.txt -e . pytest pytest-xdist hypothesis
	touch $@

.venv-oldest/ready: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	$(OLD)/python $(PIP) $(TORCH)
	$(OLD)/python $(PIP) --editable ".[imitation]" pytest pytest-xdist hypothesis
	touch $@
