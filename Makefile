# Needs Python 3.11 or later and nothing else: each target installs what it uses into $(VENV).

PYTHON ?= python3
VENV ?= .venv
TORCH_VENV ?= .venv-torch
TORCH ?= torch
NEWEST ?= 3.14
NEWEST_VENV ?= .venv-newest
ARGS ?=

BIN := $(VENV)/bin
TREE := build/tree
SUBPACKAGES := client cluster ops protos worker

.PHONY: help demo test test-slurm test-ssh test-browser test-torch test-newest soak bench lint format protos check-protos reference tree bytecode clean

help:
	@echo "make demo          run NumPy code on a pool that loses a worker, and check the bits (ARGS=table.csv for your data)"
	@echo "make test          run the tests (ARGS='-k variable' for some)"
	@echo "make test-slurm    test the scripts in deploy/slurm under a real Slurm of one node (needs root, Slurm and Munge)"
	@echo "make test-ssh      test farhand up --ssh against real sshds in network namespaces (needs root and OpenSSH)"
	@echo "make test-browser  test the dashboard in headless Chromium (needs chromium and chromedriver on the PATH)"
	@echo "make test-torch    test the PyTorch device, in $(TORCH_VENV) (TORCH=torch==2.13.0 picks the version)"
	@echo "make test-newest   run a quick subset of the tests on Python $(NEWEST), from the PATH or else through micromamba"
	@echo "make soak          check random programs against NumPy under two thousand faults, and more (about three hours)"
	@echo "make bench         measure speed and scaling (ARGS='--peer ray=PYTHON' adds a peer; see docs/speed.md)"
	@echo "make lint          check style, types and layering"
	@echo "make format        fix what ruff can fix"
	@echo "make protos        regenerate the code for protos/*.proto"
	@echo "make check-protos  check that the generated code is current"
	@echo "make reference     regenerate docs/reference.md and the table in docs/pools.md (ARGS=--check only checks them)"
	@echo "make clean         remove build output and caches"

demo: $(VENV)/.has-demo
	$(BIN)/farhand demo $(ARGS)

test: $(VENV)/.has-test bytecode
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-ssh: $(VENV)/.has-test bytecode
	$(BIN)/pytest -n 2 tests/over_ssh $(ARGS)

test-browser: $(VENV)/.has-browser bytecode
	$(BIN)/pytest tests/browser $(ARGS)

test-slurm: $(VENV)/.has-test bytecode
	$(BIN)/pytest tests/real_slurm $(ARGS)

# An environment of its own keeps PyTorch out of the other tests, which show that farhand does not need it.
test-torch:
	@$(MAKE) --no-print-directory VENV=$(TORCH_VENV) $(TORCH_VENV)/bin/python
	$(TORCH_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile '$(TORCH)' \
		--editable '.[torch,demo]' hypothesis psutil pytest pytest-timeout pytest-xdist
	$(TORCH_VENV)/bin/pytest -n 2 tests/torch_device $(ARGS)

# What leans on the interpreter: bytecode and pickles, reference counts, and how it was built.
NEWEST_TESTS := tests/release tests/workers/test_calls.py tests/workers/test_store.py tests/arrays/test_ops_views.py \
	tests/arrays/test_variables.py tests/dispatch/test_fast_paths.py tests/dispatch/test_freeing.py \
	tests/arrays/test_numpy_semantics.py tests/transport/test_shared_memory.py

test-newest: | $(NEWEST_VENV)/bin/python
	$(NEWEST_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--editable . hypothesis psutil pytest pytest-timeout
	$(NEWEST_VENV)/bin/python -m pytest $(NEWEST_TESTS) $(ARGS)

$(NEWEST_VENV)/bin/python:
	@if python$(NEWEST) -c '' 2>/dev/null; then \
		python$(NEWEST) -m venv $(NEWEST_VENV) || { rm -f $@; exit 1; }; \
	elif command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(abspath $(NEWEST_VENV)) --channel conda-forge python=$(NEWEST) pip; \
	else \
		echo "make test-newest needs python$(NEWEST) or micromamba on the PATH" >&2; exit 1; \
	fi

soak: $(VENV)/.has-test bytecode
	PYTHONPATH=tests $(BIN)/python -m chaos $(ARGS)
	$(if $(ARGS),,PYTHONPATH=tests $(BIN)/python -m programs)
	$(if $(ARGS),,PYTHONPATH=tests $(BIN)/python -m programs --pool)
	$(if $(ARGS),,PYTHONPATH=tests $(BIN)/python -m schedules)
	$(if $(ARGS),,PYTHONPATH=tests $(BIN)/python -m pool_chaos)
	$(if $(ARGS),,FARHAND_SHARED_MEMORY=0 PYTHONPATH=tests $(BIN)/python -m pool_chaos)
	$(if $(ARGS),,$(BIN)/pytest -n 2 --thorough tests/arrays/test_ops.py tests/training/test_coordinator.py tests/pools)

# A missed target fails the whole, but only after the remaining scripts have given their figures.
bench: $(VENV)/.has-bench bytecode
	@status=0; \
	$(BIN)/python benchmarks/compare.py --out build/bench.json $(ARGS) || status=1; \
	for script in scaling pools network costs recovery row_writes flat_memory out_of_core dashboard climatology $(if $(shell command -v valgrind),counting_cost); do \
		echo; echo "benchmarks/$$script.py"; $(BIN)/python benchmarks/$$script.py || status=1; \
	done; \
	echo; echo "Not run, since it needs several gigabytes: benchmarks/checkpoint_memory.py"; \
	exit $$status

lint: $(VENV)/.has-lint tree
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=$(TREE) $(BIN)/mypy -p farhand
	PYTHONPATH=$(TREE) $(BIN)/lint-imports --no-logo

format: $(VENV)/.has-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

protos: $(VENV)/.has-lint
	$(BIN)/python tools/generate_protos.py

check-protos: $(VENV)/.has-lint
	$(BIN)/python tools/generate_protos.py --check

reference: $(VENV)/.has-lint
	$(BIN)/python tools/generate_reference.py $(ARGS)
	$(BIN)/python tools/generate_patterns.py $(ARGS)

# As pip does for an ordinary install. Where Python is told to write none, each worker would compile the source anew.
bytecode: | $(BIN)/python
	@$(BIN)/python -m compileall -q api $(SUBPACKAGES)

# mypy and import-linter do not follow setuptools' package-dir mapping, so they read this tree of links to the source.
tree:
	@rm -rf $(TREE) && mkdir -p $(TREE)/farhand
	@cd $(TREE)/farhand && ln -s ../../../api/* $(addprefix ../../../,$(SUBPACKAGES)) .

clean:
	rm -rf build dist .hypothesis .*_cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("farhand needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
