PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

.PHONY: verify test test-all test-cuda lint test-light

verify: $(READY)
	$(BIN)/scratchnet verify $(ARGS)

# One thread for each worker, or their pools spin against each other.
test: $(READY)
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

test-all:
	$(MAKE) test ARGS="--thorough $(ARGS)"

# Fails where there is no GPU, rather than skipping everything.
test-cuda: $(READY)
	$(BIN)/python -m benchmarks.devices
	$(BIN)/pytest -q -n auto --maxprocesses 8 tests/checker/test_cuda.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The install that docs/baselines.md describes: no torch.
test-light:
	$(PYTHON) -m venv --clear .venv-light
	.venv-light/bin/pip install -q -r requirements-replay.txt
	.venv-light/bin/pip install -q --no-deps .
	! .venv-light/bin/pip show -q torch
	.venv-light/bin/scratchnet replay tests/stored/baseline-v1

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
