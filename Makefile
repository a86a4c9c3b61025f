PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# pip would compile on one core. Like pip, this passes over files written for a newer Python.
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x '/site-packages/.*/tests/' . || true

# `test-gpu` installs nothing. It takes the active environment, or else .venv where there is one.
GPU_PYTHON ?= $(if $(VIRTUAL_ENV),$(PYTHON),$(firstword $(wildcard $(BIN)/python) $(PYTHON)))
ifeq ($(origin PYTHON),command line)
GPU_PYTHON := $(PYTHON)
endif

.PHONY: demo test test-gpu test-long lint

demo: .venv/.installed
	$(BIN)/mastercopy demo

# OpenMP's idle threads would spin, on cores that the other worker needs.
test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2

test-gpu:
	$(GPU_PYTHON) -m tests.gpu

test-long: .venv/.installed-test
	$(BIN)/pytest -m long -s

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck -x scripts/*.sh config_tasks/*.sh .ci/run

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	$(COMPILE)
	touch $@

.venv/.installed-test: .venv/.installed
	$(INSTALL) --editable '.[test]'
	$(COMPILE)
	touch $@
