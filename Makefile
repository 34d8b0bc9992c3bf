PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RUNTIMES := build/runtimes
CHROMIUM ?= $(shell command -v chromium)
VK_ICD_FILENAMES ?= /usr/lib/chromium/vk_swiftshader_icd.json

.PHONY: demo test test-all test-runtimes test-arm runtimes lint docs benchmark benchmark-language

demo: $(VENV)/installed
	mkdir -p build
	$(BIN)/torch2tfl convert models/cnn.py build/cnn.tflite
	$(BIN)/torch2tfl verify models/cnn.py build/cnn.tflite

test: $(VENV)/installed-dev
	$(BIN)/pytest -q -n auto

# Every operator of PyTorch's OpInfo database, and many more random graphs.
test-all: $(VENV)/installed-dev
	$(BIN)/pytest -q -n auto --exhaustive

# `make test` skips the tests whose runtime is absent. Here they must run.
test-runtimes: runtimes $(VENV)/installed-dev
	REQUIRE_RUNTIMES=1 $(BIN)/pytest -q -n auto

# LiteRT for aarch64, under qemu. No other target runs these tests.
test-arm: $(RUNTIMES)/arm/installed $(VENV)/installed-dev
	REQUIRE_RUNTIMES=1 $(BIN)/pytest -q tests/runtime/test_arm.py --arm

runtimes: $(patsubst %,$(RUNTIMES)/%/installed,old micro vela lm mediapipe) examples/browser/node_modules/installed
	@test -x "$(CHROMIUM)" || { echo "Chromium is missing: apt-get install chromium, or set CHROMIUM to its path." >&2; exit 1; }
	@test -f "$(VK_ICD_FILENAMES)" || { echo "SwiftShader is missing: it comes with Chromium. Set VK_ICD_FILENAMES to its vk_swiftshader_icd.json." >&2; exit 1; }
	@$(PYTHON) -c 'import ctypes; ctypes.CDLL("libvulkan.so.1")' 2>/dev/null || { echo "SwiftShader's Vulkan loader is missing: apt-get install libvulkan1." >&2; exit 1; }

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/installed-dev
	$(BIN)/python -m torch2tfl.lowering.catalog > docs/operators.md

# litert-torch pins versions of its own, so it gets an environment of its own. pip has compiled it to bytecode,
# which it does not do for an editable install such as ours.
benchmark: $(VENV)-benchmark/installed
	$(VENV)-benchmark/bin/python -m compileall -q torch2tfl
	$(VENV)-benchmark/bin/python -m benchmarks.compare
	$(VENV)-benchmark/bin/python -m benchmarks.dynamic
	$(VENV)-benchmark/bin/python -m benchmarks.scaling
	$(VENV)-benchmark/bin/python -m benchmarks.decisions

benchmark-language: $(VENV)-benchmark-language/installed $(VENV)-peer-language/installed
	$(VENV)-benchmark-language/bin/python -m benchmarks.language --peer $(VENV)-peer-language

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

$(VENV)-benchmark-language/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e ".[litertlm]" litert-lm
	touch $@

# litert-torch imports tensorflow without declaring it, and fails with newer transformers.
$(VENV)-peer-language/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q litert-torch tensorflow transformers==5.14.1
	touch $@

# The runtimes need conflicting versions of numpy, so each gets an environment of its own.
PACKAGES_old := tflite-runtime==2.14.0 "numpy<2"
PACKAGES_micro := --pre tflite-micro
PACKAGES_vela := ethos-u-vela
PACKAGES_lm := litert-lm
PACKAGES_mediapipe := mediapipe

$(RUNTIMES)/%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(PACKAGES_$*)
	touch $@

# Python comes from conda-forge, and this machine's pip puts the aarch64 wheels beside it.
$(RUNTIMES)/arm/installed:
	@command -v qemu-aarch64 >/dev/null && test -f /usr/aarch64-linux-gnu/lib/libstdc++.so.6 || { echo "qemu or ARM's C libraries are missing: apt-get install qemu-user libstdc++6-arm64-cross." >&2; exit 1; }
	@command -v micromamba >/dev/null || { echo "micromamba is missing: it fetches a Python for aarch64." >&2; exit 1; }
	rm -rf $(@D)
	micromamba create -q -y -p $(abspath $(@D)) --platform linux-aarch64 --override-channels -c conda-forge python=3.11
	$(PYTHON) -m pip install -q --target $(@D)/packages --python-version 3.11 --only-binary :all: --no-compile \
		$(patsubst %,--platform manylinux%_aarch64,2014 _2_27 _2_28) ai-edge-litert
	printf '#!/bin/sh\nexec qemu-aarch64 "$$(dirname "$$0")/python3.11" "$$@"\n' > $(@D)/bin/emulated
	chmod +x $(@D)/bin/emulated
	touch $@

examples/browser/node_modules/installed: examples/browser/package.json
	cd $(<D) && npm install --no-audit --no-fund
	touch $@
