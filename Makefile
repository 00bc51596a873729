# PYTHON picks the interpreter, VENV the folder, and ARGS goes to the script or to pytest:
#     make train PYTHON=python3.12 ARGS="--env Breakout-v5"
VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= $(if $(wildcard $(BIN)/pip),$(BIN)/python,python3)

# CUDA 13 needs driver 580 or newer.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -Eom1 '^[0-9]+')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo ,cuda || echo ,cuda12))
EXTRAS ?= dev$(CUDA)

VERSION_OF := -c 'import sys; print("%d.%d" % sys.version_info[:2])'
VERSION := $(shell $(PYTHON) $(VERSION_OF))
INSTALLED := $(VENV)/installed-$(VERSION)-$(EXTRAS)
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: install install-suites install-gpu-compile train test test-slow test-share test-suites test-gpu-compile test-mjlab test-oldest test-all lint format docs learning bench

install: $(INSTALLED)

# Both installers compile bytecode, without which every start takes seconds longer.
$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "jaxrl needs Python 3.11 or newer: make PYTHON=/path/to/python3.12" >&2; exit 2; }
	@if [ "$$($(BIN)/python $(VERSION_OF) 2>/dev/null)" != "$(VERSION)" ] || [ ! -e $(BIN)/pip ]; then \
	  $(PYTHON) -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV); fi
	if command -v uv >/dev/null; \
	  then uv pip install --compile-bytecode --python $(BIN)/python -e ".[$(EXTRAS)]"; \
	  else $(BIN)/python -m pip install --compile -e ".[$(EXTRAS)]"; fi
	$(BIN)/python -m compileall -q jaxrl
	@touch $@

train: install
	$(BIN)/python experiments/ppo_atari.py --num-envs 64 $(ARGS)

test: install
	$(PYTEST) -m "not slow and not suites and not gpu_compile" $(ARGS)

test-slow: install
	$(PYTEST) -m "slow and not exhaustive and not suites" $(ARGS)

# Two minutes of the exhaustive tests, in an order that SEED decides.
SEED ?= $(shell git rev-parse --short=12 HEAD: 2>/dev/null || echo 0)
test-share: install-suites
	$(PYTEST) -m exhaustive --share $(SEED) $(ARGS)

install-suites:
	$(MAKE) install EXTRAS=$(EXTRAS),suites

test-suites: install-suites
	$(PYTEST) -m "suites and not exhaustive" tests/envs/jax_suites $(ARGS)

# It has a venv of its own, since JAX complains at every start of a CUDA plugin without its libraries.
install-gpu-compile:
	$(MAKE) install VENV=$(VENV)-gpu-compile PYTHON=$(PYTHON) EXTRAS=test,gpu-compile

test-gpu-compile: install-gpu-compile
	$(VENV)-gpu-compile/bin/python -m pytest -n 2 --dist worksteal tests/test_gpu_compile.py $(ARGS)

# mjlab needs an older MuJoCo than the other suites, so it has a venv of its own too.
test-mjlab:
	$(MAKE) install VENV=$(VENV)-mjlab PYTHON=$(PYTHON) EXTRAS=test,onnx,mjlab
	$(VENV)-mjlab/bin/python -m pytest tests/envs/torch_envs $(ARGS)

# The oldest release of each dependency that pyproject.toml admits. Only uv can pick those.
test-oldest:
	uv venv --clear --python $(PYTHON) $(VENV)-oldest
	uv pip install --compile-bytecode --python $(VENV)-oldest --resolution lowest-direct -e ".[dev]"
	$(VENV)-oldest/bin/python -m pytest -n 2 --dist worksteal -m "not slow and not suites and not gpu_compile" $(ARGS)

test-all: install-suites
	$(PYTEST) -m "not gpu_compile" $(ARGS)
	$(MAKE) test-gpu-compile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix --exit-zero .
	$(BIN)/ruff format .

docs: install
	$(BIN)/python -m tools.settings_reference > docs/settings.md
	$(BIN)/python -m tools.api_reference > docs/api.md

bench: install
	$(BIN)/python benchmarks/bench.py $(ARGS)

learning: install
	$(BIN)/python benchmarks/learning.py $(ARGS)
