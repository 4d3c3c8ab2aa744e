PYTHON ?= python3
VENV ?= .venv
# The CuPy wheel must match the driver. Without one, either runs on the simulator.
CUDA ?= $(if $(shell nvidia-smi 2>/dev/null | grep -E 'CUDA.* Version: 12\.'),12,13)
# The machine that `make gpu-bundle` is for.
FOR_PYTHON ?= 3.12
FOR_MACHINE ?= $(shell uname -m)
OFFLINE_PYTHON ?= python$(FOR_PYTHON)
# Takes the network away from a command, where the kernel lets a user do that.
OFFLINE = $(shell unshare --map-root-user --net true 2>/dev/null && echo unshare --map-root-user --net)
BIN = $(VENV)/bin
PIP = -m pip install --quiet --disable-pip-version-check --no-compile
NATIVE_SOURCES = $(shell find csrc cupool/include -type f -not -name '*.pyc')
C_FILES = $(shell find csrc cupool examples tests -name '*.[ch]' -o -name '*.cpp')
# The groups keep their order, since sorting them by their number of tests would leave the few long tests to the end.
IN_PARALLEL = --numprocesses auto --maxprocesses 8 --dist loadgroup --no-loadscope-reorder
MICROMAMBA ?= micromamba
MPI = $(CURDIR)/build/mpi
OTHER_CUPYS = cupy-cuda12x==13.* cupy-cuda12x==14.*
# Hundreds of tests start a new Python. Many containers set this, and each would then compile CuPy and NumPy anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build test bench lint format test-package test-bundle test-mpi gpu-wheels gpu-check gpu-bundle clean

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installing also compiles.
$(VENV)/ready: pyproject.toml | $(BIN)/python
	$(BIN)/python $(PIP) -e '.[cuda$(CUDA)]' 'setuptools>=77'
	touch $(VENV)/built $@

$(VENV)/ready-for-tests: pyproject.toml | $(BIN)/python
	$(BIN)/python $(PIP) -e '.[cuda$(CUDA),test,lint]' 'cuda-toolkit[nvrtc,cudart]==$(CUDA).*' rmm-cu$(CUDA)
	touch $(VENV)/built $(VENV)/ready $@

$(VENV)/built: setup.py $(NATIVE_SOURCES)
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

# In two steps, since make would not notice that the first has done the work of the second.
build: $(VENV)/ready
	@$(MAKE) --no-print-directory --silent $(VENV)/built

test: $(VENV)/ready-for-tests
	@$(MAKE) --no-print-directory build
	$(BIN)/python -m pytest $(IN_PARALLEL)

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
	rm -rf build/package && mkdir -p build
	$(BIN)/python -m build --outdir build/package . >build/package.log 2>&1 || { cat build/package.log; exit 1; }
	$(PYTHON) -m venv build/package/venv
	cd build/package && wheel=$$(ls *.whl) && set -ef && for cupy in $(OTHER_CUPYS); do \
		venv/bin/python $(PIP) $$wheel $$cupy hypothesis pytest pytest-timeout; \
		venv/bin/cupool doctor --check --simulate; \
		venv/bin/cupool bench --no-fit --no-programs --passes 1; \
		venv/bin/pytest -q -c ../../pyproject.toml ../../tests/core ../../tests/plan; \
	done

# conda-forge's Open MPI is built with CUDA. mpi4py stays out of the environment, where it would change the doctor's notes.
$(MPI)/ready: | $(VENV)/ready-for-tests
	@command -v $(MICROMAMBA) >/dev/null || { echo 'make test-mpi needs micromamba, to install Open MPI.' >&2; exit 1; }
	rm -rf $(MPI)
	$(MICROMAMBA) create --quiet --yes --prefix $(MPI) --override-channels --channel conda-forge 'openmpi=5.0'
	$(BIN)/python $(PIP) --target $(MPI)/python 'mpi4py>=4.1'
	touch $@

# Two ranks on this machine exchange CuPy arrays on the simulator.
test-mpi: $(MPI)/ready
	@$(MAKE) --no-print-directory build
	PATH="$(MPI)/bin:$$PATH" PYTHONPATH=$(MPI)/python MPI4PY_LIBMPI=$(MPI)/lib/libmpi.so \
		$(BIN)/python -m pytest tests/mpi/check_open_mpi.py

# For a machine with a GPU. Once the wheels are fetched, the check needs no network.
gpu-wheels:
	$(PYTHON) -m bench gpu-check wheels --cuda $(CUDA)

gpu-check:
	$(PYTHON) -m bench gpu-check --cuda $(CUDA)

# For a machine with a GPU, CuPy and pytest, and no network.
gpu-bundle: $(VENV)/ready
	$(BIN)/python -m bench gpu-bundle build/gpu-bundle --python $(FOR_PYTHON) --machine $(FOR_MACHINE)

# Rehearses the bundle on the simulator, with no network and a Python that has CuPy and pytest, but no cffi and no pip.
test-bundle: gpu-bundle
	rm -rf build/offline
	$(OFFLINE_PYTHON) -m venv --without-pip build/offline
	$(BIN)/python -m pip --python build/offline install --quiet --no-compile cupy-cuda$(CUDA)x pytest
	build/offline/bin/python -c "import importlib.util as u; assert not any(map(u.find_spec, ['cffi', 'pip', 'setuptools']))"
	cd build/offline && $(OFFLINE) bin/python ../gpu-bundle/check.py --rehearse --report report.md \
		|| { cat report.md; exit 1; }
	grep -q '^# cupool rehearsal: passed' build/offline/report.md

clean:
	rm -rf build dist *.egg-info .venv*
	find cupool -name '*.so' -delete
