# Every target sets up what it needs, in .venv. docs/building.md describes the targets and these settings.
PYTHON ?= python3
BUILD ?= build
JOBS ?= $(shell nproc)
WORKERS ?= $(shell echo $$(($(JOBS) < 8 ? $(JOBS) : 8)))
CUDA ?=
GPUS ?=
ARGS ?=

export CUDA GPUS JOBS
SETUP := $(PYTHON) scripts/make_venv.py
IN_VENV := PATH="$(CURDIR)/.venv/bin:$$PATH"
REAL_LAYERS := $(BUILD)/real-layers.safetensors

.PHONY: build run test test-cpp test-python test-engines lint check-kernels wheel bundle clean
.NOTPARALLEL:
.DELETE_ON_ERROR:

build:
	@$(SETUP) build
	@$(IN_VENV) scripts/build $(BUILD)

run: build
	@$(SETUP) run
	@.venv/bin/narrowgauge bench $(ARGS)

test: test-cpp test-python

test-cpp:
	@$(SETUP) build
	@$(IN_VENV) scripts/build $(BUILD) --test

test-python: build
	@$(SETUP) run models test
	@$(IN_VENV) OMP_NUM_THREADS=1 python -m pytest --numprocesses=$(WORKERS) --dist=worksteal $(ARGS)

test-engines: build
	@$(IN_VENV) python tests/engines/run.py $(ARGS)

lint: build
	@$(SETUP) run models lint
	@$(IN_VENV) scripts/lint $(BUILD)

check-kernels: build
	@.venv/bin/python scripts/check_kernels.py $(BUILD)

wheel:
	@$(SETUP) build wheel
	$(IN_VENV) CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) python -m pip wheel --no-build-isolation --no-deps --wheel-dir dist $(ARGS) .

bundle: build $(REAL_LAYERS)
	@$(IN_VENV) scripts/make_bundle $(REAL_LAYERS)

# The layers come from the CPU quantiser, so a change to a kernel does not call for a new export.
$(REAL_LAYERS): examples/real_layers.py | build
	@$(SETUP) models
	.venv/bin/python examples/real_layers.py --export $@

clean:
	rm -rf $(BUILD) bundle dist python/narrowgauge/lib
