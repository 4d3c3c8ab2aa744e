PYTHON ?= python3
VENV ?= .venv
# The CuPy wheel must match the driver. Without one, either runs on the simulator.
CUDA ?= $(if $(shell nvidia-smi 2>/dev/null | grep -E 'CUDA.* Version: 12\.'),12,13)
BIN = $(VENV)/bin
PIP = -m pip install --quiet --disable-pip-version-check
C_FILES = $(shell find csrc cupool examples tests -name '*.[ch]' -o -name '*.cpp')
OTHER_CUPYS = cupy-cuda12x==13.* cupy-cuda12x==14.*

.PHONY: build test bench lint format test-package gpu-wheels gpu-check clean

$(VENV)/ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP) -e '.[cuda$(CUDA)]' 'setuptools>=77'
	touch $@

$(VENV)/ready-for-tests: $(VENV)/ready
	$(BIN)/python $(PIP) -e '.[test,lint]' 'cuda-toolkit[nvrtc,cudart]==$(CUDA).*'
	touch $@

build: $(VENV)/ready
	$(BIN)/python setup.py --quiet build_ext --inplace

test: $(VENV)/ready-for-tests build
	$(BIN)/python -m pytest

bench: build
	$(BIN)/cupool bench

lint: $(VENV)/ready-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	CFLAGS='-O2 -Wall -Wextra -Werror' $(BIN)/python setup.py --quiet build_ext --force -b build/strict -t build/strict

format: $(VENV)/ready-for-tests
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_FILES)

# Builds the sdist and from it the wheel, then uses that outside the checkout, on the CuPys that `make test` does not.
test-package: $(VENV)/ready-for-tests
	rm -rf build/package
	$(BIN)/python -m build --outdir build/package . >build/package.log 2>&1 || { cat build/package.log; exit 1; }
	$(PYTHON) -m venv build/package/venv
	cd build/package && wheel=$$(ls *.whl) && set -ef && for cupy in $(OTHER_CUPYS); do \
		venv/bin/python $(PIP) $$wheel $$cupy hypothesis pytest pytest-timeout; \
		venv/bin/cupool doctor; \
		venv/bin/cupool bench; \
		venv/bin/pytest -q -c ../../pyproject.toml ../../tests/core ../../tests/plan; \
	done

# For a machine with a GPU. Once the wheels are fetched, the check needs no network.
gpu-wheels:
	$(PYTHON) bench/gpu_check.py wheels --cuda $(CUDA)

gpu-check:
	$(PYTHON) bench/gpu_check.py --cuda $(CUDA)

clean:
	rm -rf build dist *.egg-info .venv*
	find cupool -name '*.so' -delete
