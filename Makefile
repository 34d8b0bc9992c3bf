PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint docs benchmark

demo: $(VENV)/installed
	mkdir -p build
	$(BIN)/torch2tfl convert models/cnn.py build/cnn.tflite
	$(BIN)/torch2tfl verify models/cnn.py build/cnn.tflite

test: $(VENV)/installed-dev
	$(BIN)/pytest -q -n auto

# Every operator of PyTorch's OpInfo database, and many more random graphs.
test-all: $(VENV)/installed-dev
	$(BIN)/pytest -q -n auto --exhaustive

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/installed-dev
	$(BIN)/python -m torch2tfl.catalog > docs/operators.md

# litert-torch pins versions of its own, so it gets an environment of its own.
benchmark: $(VENV)-benchmark/installed
	$(VENV)-benchmark/bin/python -m benchmarks.compare
	$(VENV)-benchmark/bin/python -m benchmarks.dynamic
	$(VENV)-benchmark/bin/python -m benchmarks.scaling

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ $(VENV)/installed

$(VENV)-benchmark/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)-benchmark
	$(VENV)-benchmark/bin/pip install -q -e ".[benchmark]"
	touch $@
