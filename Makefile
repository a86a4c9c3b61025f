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

.PHONY: demo test test-quick test-gpu test-long lint pytest

demo: .venv/.installed
	$(BIN)/mastercopy demo

# mypy uses one core, so the tests start beside it.
test: .venv/.installed-test
	$(MAKE) --no-print-directory --jobs 2 lint pytest

# OpenMP's idle threads would spin, on cores that the other workers need.
# On two cores, the third worker uses the time in which tests wait for a signal or a lease.
pytest: .venv/.installed-test
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 3 --dist worksteal

# The kernels, models, flags and checkpoint format, and a few whole runs against their stored losses.
QUICK := tests/test_architecture.py tests/mastercopy/test_layers.py tests/test_compatibility.py tests/arguments tests/data_utils tests/fp16 tests/ops \
	tests/model tests/mpu tests/mastercopy/checkpoint/test_checkpoints.py tests/mastercopy/runs/test_record.py \
	tests/engines/test_train_step.py tests/tasks/test_file_forms.py tests/training/test_recorded_losses.py tests/training/test_resuming.py

test-quick: .venv/.installed-test
	$(BIN)/ruff check .
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --exitfirst $(QUICK)

test-gpu:
	$(GPU_PYTHON) -m tests.gpu $(PYTEST_ARGS)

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
