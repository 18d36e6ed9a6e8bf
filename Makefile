# The default interpreter is the version in .python-version, or else python3.
DEFAULT_PYTHON := $(shell name=python$$(cat .python-version); $$name -c '' 2>/dev/null && echo $$name || echo python3)
PYTHON ?= $(DEFAULT_PYTHON)
# Halide has no build for Python 3.14 or later. PYENV_VERSION lets pyenv find a version that is not selected.
HALIDE_PYTHON ?= PYENV_VERSION=3.13 python3.13
HALIDE_VENV ?= .venv-halide

VERSION := $(shell $(PYTHON) -c 'import sys; sys.version_info >= (3, 14) and print("%d.%d" % sys.version_info[:2] + sys.abiflags)')
ifeq ($(VERSION),)
$(error PYTHON=$(PYTHON) is not Python 3.14 or later; set PYTHON to an interpreter that is)
endif

# An environment is used only by the interpreter that made it. Only the default interpreter uses .venv.
identify_python = $(shell $(1) -c 'import os, sys; print(os.path.realpath(sys._base_executable), sys.version_info[:2])' 2>/dev/null)
IDENTITY := $(call identify_python,$(PYTHON))
identify_venv = $(if $(wildcard $(1)/pyvenv.cfg),$(call identify_python,$(1)/bin/python),$(IDENTITY))
ifeq ($(call identify_python,$(DEFAULT_PYTHON)) $(call identify_venv,.venv),$(IDENTITY) $(IDENTITY))
VENV ?= .venv
else
VENV ?= .venv-$(VERSION)
endif
ifneq ($(call identify_venv,$(VENV)),$(IDENTITY))
$(error $(VENV) belongs to another interpreter than $(PYTHON); set VENV to another directory)
endif
BIN := $(VENV)/bin

.PHONY: demo test lint bench tutorials docs install-torch check-install

demo: $(VENV)/.installed
	$(BIN)/python tutorials/quickstart.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(if $(HALIDE_PYTHON),$(HALIDE_VENV)/.installed) $(VENV)/.bench
	$(BIN)/python -m benchmarks --halide-python $(HALIDE_VENV)/bin/python $(ARGS)

tutorials: $(VENV)/.tutorials
	$(BIN)/python tutorials/execute.py

docs: $(VENV)/.docs
	$(BIN)/python -m mkdocs build

install-torch: $(VENV)/.torch

check-install:
	.ci/check-install $(PYTHON)

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench $(VENV)/.tutorials $(VENV)/.docs $(VENV)/.torch: $(VENV)/.%: $(VENV)/.installed
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@

$(HALIDE_VENV)/.installed:
	@$(HALIDE_PYTHON) -c 'import sys; sys.exit(sys.version_info >= (3, 14))' 2>/dev/null || { \
		echo 'The Halide peer needs Python 3.13. Set HALIDE_PYTHON to that interpreter, or leave Halide out:'; \
		echo '  make bench HALIDE_PYTHON= ARGS="--peers NumPy PyTorch"'; exit 1; } >&2
	$(HALIDE_PYTHON) -m venv $(HALIDE_VENV)
	$(HALIDE_VENV)/bin/python -m pip install -q halide numpy
	touch $@
