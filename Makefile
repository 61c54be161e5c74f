PYTHON ?= python3
ARGS ?=
BIN := .venv/bin
UV := .venv-uv/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode --constraints constraints.txt

# The newest Python that Paddle has a build for.
PADDLE_PYTHON_VERSION ?= 3.13
PADDLE_INDEX ?= https://www.paddlepaddle.org.cn/packages/stable/cu126/
# From 3.9 on, Triton emits CUDA 13 code for sm_90 and newer, which needs driver 580.
PADDLE_TRITON ?= triton>=3.6,<3.9
GPU_RUN ?= reports/latest

# Expanded by the shell, because a prerequisite may have only just built the environment.
WITH_PADDLE = for directory in .venv-gpu .venv-paddle; do test ! -f $$directory/.ready || \
	export LOSSBENCH_PADDLE_PYTHON="$${LOSSBENCH_PADDLE_PYTHON:-$(CURDIR)/$$directory/bin/python}"; done;
# Two test processes share the cores, so the idle OpenMP threads of one must not spin.
PYTEST = OMP_WAIT_POLICY=passive KMP_BLOCKTIME=0 $(1)/bin/python -m pytest -n 2 --dist loadfile

.PHONY: help bench parity port train report test test-torch test-paddle lint setup setup-paddle setup-gpu gpu-check

help:
	@echo 'make bench, parity, port, train or report, with ARGS="--help" for their flags;'
	@echo 'make test, lint or setup; make setup-gpu or gpu-check (see docs/gpu.md)'

bench parity port train: setup
	@$(WITH_PADDLE) $(BIN)/lossbench $@ $(ARGS)

report: .venv/.ready
	$(BIN)/lossbench report $(ARGS)

test: test-torch test-paddle

test-torch: setup
	@$(WITH_PADDLE) $(call PYTEST,.venv) -m "not paddle" $(ARGS)

test-paddle: setup-paddle
	$(call PYTEST,.venv-paddle) -m paddle $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check $(ARGS)
	$(BIN)/ruff format --check
	$(BIN)/mypy

setup: .venv/.ready
	@$(MAKE) --silent setup-paddle || printf '%s\n' >&2 \
		'Continuing without Paddle, which needs Python $(PADDLE_PYTHON_VERSION). To add it, install that Python' \
		'(`uv python install $(PADDLE_PYTHON_VERSION)`, pyenv or conda), put it on PATH and run `make setup-paddle`.'

setup-paddle: .venv-paddle/.ready

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet --constraint constraints.txt uv

.venv/.ready: pyproject.toml constraints.txt .python-version | $(UV)
	@echo 'Building .venv: the suite, Torch, JAX and Keras'
	$(UV) venv --quiet --clear .venv
	$(INSTALL) --python .venv --editable ".[torch,jax,keras,test,lint]" optax
	touch $@

# PYENV_VERSION makes pyenv's shim, if there is one, resolve to that version.
.venv-paddle/.ready: pyproject.toml constraints.txt | $(UV)
	@echo 'Building .venv-paddle: Paddle on Python $(PADDLE_PYTHON_VERSION)'
	PYENV_VERSION=$(PADDLE_PYTHON_VERSION) $(UV) venv --quiet --clear --python $(PADDLE_PYTHON_VERSION) .venv-paddle
	$(INSTALL) --python .venv-paddle --editable ".[paddle,test]"
	touch $@

setup-gpu: .venv/.ready
	PYENV_VERSION=$(PADDLE_PYTHON_VERSION) $(UV) venv --clear --seed --python $(PADDLE_PYTHON_VERSION) .venv-gpu
	.venv-gpu/bin/pip install --index-url $(PADDLE_INDEX) paddlepaddle-gpu==3.3.1
	$(INSTALL) --python .venv-gpu --editable ".[suite]" "$(PADDLE_TRITON)"
	touch .venv-gpu/.ready

# Installs nothing: it runs this checkout with the PYTHON that it is given.
gpu-check:
	$(PYTHON) tools/gpu_check.py --out $(GPU_RUN) \
		$(if $(wildcard .venv-gpu/.ready),--paddle .venv-gpu/bin/python) $(ARGS)
