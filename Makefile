PYTHON ?= python3
# The torch that goes into .venv. Any version from 2.6 on works.
TORCH ?= torch==2.13.0
# Python and torch, from the oldest that are supported to the newest.
MATRIX ?= 3.10:2.6 3.12:2.9 3.11:2.13 3.15:2.16
OWN_PATH := $(PATH)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(CURDIR)/.tools/bin:$(PATH)
# Otherwise each start of pytest compiles its plugins and the tests anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-cluster test-drill test-gpu test-slow test-sweeps test-unit test-matrix lint generate bench setup

demo: setup
	@$(BIN)/rankwatch demo $(ARGS)

# tests/conftest.py decides the order of the files.
test: setup
	$(BIN)/pytest --numprocesses=5 --dist=loadfile --no-loadscope-reorder \
		--ignore=tests/drill --ignore=tests/sweeps -m 'not slow' $(ARGS)

test-sweeps: setup
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m 'not slow' tests/sweeps $(ARGS)

test-slow: setup
	$(BIN)/pytest --numprocesses=4 --ignore=tests/drill -m slow $(ARGS)

test-drill: setup
	$(BIN)/pytest --numprocesses=5 tests/drill $(ARGS)

test-cluster: setup
	scripts/get-kubernetes.sh
	tests/cluster/images/build.sh
	$(BIN)/pytest --timeout=600 tests/cluster $(ARGS)

# It installs nothing, since it is to test the torch that the user's jobs have.
test-gpu:
	@PATH='$(OWN_PATH)' PYTHONPATH="exporter:$$PYTHONPATH" $(PYTHON) -m tests.gpu $(ARGS)

test-unit: setup
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m 'not slow' tests/unit $(ARGS)

test-matrix: setup
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	ARGS='$(ARGS)' scripts/test-matrix.sh $(MATRIX)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: .venv/installed
	$(BIN)/python -m rankwatch.mixin.reference
	$(BIN)/rankwatch generate --out .
	$(BIN)/python -m rankwatch.mixin.chart helm/rankwatch

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

# Without Prometheus the demo shows the agent's own view, and tests that need it skip outside CI.
setup: .venv/installed
	-@scripts/get-tools.sh

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check '$(TORCH)'
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
