PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
C_FILES = $(shell find csrc tests cupool examples -name '*.[ch]' 2>/dev/null)

.PHONY: build test lint format

$(VENV)/ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e '.[cuda13,test,lint]' 'cuda-toolkit[nvrtc,cudart]==13.*'
	touch $@

build: $(VENV)/ready
	$(BIN)/python setup.py -q build_ext --inplace

test: build
	$(BIN)/python -m pytest

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
