# Each target makes the environment that it needs. Where its Python is not on PATH, add PYTHON=/path/to/python.
VERSION := $(shell cat .python-version)
PYTHON := python$(VERSION)
VENV := .venv
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-3.15 test-free-threaded test-gpu-versions test-clients test-optimum test-ray test-install \
	test-arm test-gpu bench FORCE

demo: $(VENV)/has-compare
	$(BIN)/python -m examples.demo

test: $(VENV)/has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto

# The quick tests. ONNX Runtime has no build for 3.15, so those that compare with it skip.
test-3.15:
	$(MAKE) VERSION=3.15 VENV=build/3.15 build/3.15/has-test-extras
	build/3.15/bin/pytest -q -n auto tests/api tests/cli tests/rewrites tests/safety/test_bad_models.py \
		tests/safety/test_process.py tests/kernels/test_loops.py tests/kernels/test_rows.py \
		tests/cuda/test_gpu_sessions.py $(wildcard tests/test_*.py)

# A library that turns the GIL back on warns, and that is an error here.
test-free-threaded:
	$(MAKE) VERSION=$(VERSION)t VENV=build/free-threaded build/free-threaded/has-test-base
	build/free-threaded/bin/python -c 'import sys; assert not sys._is_gil_enabled(), "this build has the GIL"'
	build/free-threaded/bin/pytest -q -W 'error:The global interpreter lock' tests/api/test_session.py \
		tests/api/test_scheduling.py tests/safety/test_process.py tests/test_cache.py tests/test_perf.py

# GPU machines run the tree on their own Python and libraries, which are older than the package requires.
test-gpu-versions:
	$(MAKE) VERSION=3.12 VENV=build/3.12 build/3.12/pyvenv.cfg
	build/3.12/bin/python -m pip install --quiet --requirement tests/cuda/oldest.txt
	PYTHONPATH=src build/3.12/bin/python -c 'import bench.gpu'
	PYTHONPATH=src build/3.12/bin/pytest -q tests/cuda -k 'gpu_sessions or (agrees_and_compiles and transformer)'

# Each list in tests/arm runs where the target that it is named after is the best.
test-arm:
	$(MAKE) --jobs=2 --output-sync test-arm-neon test-arm-neondot

ifneq ($(filter aarch64 arm64,$(shell uname -m)),)
test-arm-%: $(VENV)/has-test
	SARDONYX_TEST_TARGET=$* SARDONYX_TARGET=$* $(BIN)/pytest -q @tests/arm/$*.txt
else
# The first has no dot product, so a stray one is an illegal instruction. Sardonyx must detect each by itself.
CPU_neon := cortex-a72
CPU_neondot := neoverse-n1

test-arm-%: build/arm/installed
	SARDONYX_TEST_TARGET=$* QEMU_CPU=$(CPU_$*) QEMU_LD_PREFIX=build/arm/aarch64-conda-linux-gnu/sysroot \
		PYTHONPATH=src:build/arm/packages qemu-aarch64 build/arm/bin/python -m pytest -q @tests/arm/$*.txt
endif

# The host's pip installs the wheels and compiles their bytecode, which would take minutes under emulation.
build/arm/installed: pyproject.toml .python-version | $(VENV)/pyvenv.cfg
	@command -v qemu-aarch64 >/dev/null && command -v micromamba >/dev/null || { \
		echo 'This needs qemu-user, from your package manager, and micromamba: https://mamba.readthedocs.io.'; \
		exit 1; } >&2
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge --platform linux-aarch64 \
		python=$(VERSION) sysroot_linux-aarch64=2.28
	$(BIN)/python -m pip install --quiet --target $(@D)/packages --only-binary :all: \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 '.[test-base]'
	touch $@

test-clients: $(VENV)/has-test $(VENV)/has-clients
	$(BIN)/pytest -q tests/clients

# It holds other packages at old versions, so it has an environment of its own.
test-optimum:
	$(MAKE) VENV=build/optimum build/optimum/has-optimum
	build/optimum/bin/pytest -q tests/clients -k optimum

# Serve listens on every interface, so it runs where there is only loopback.
test-ray: $(VENV)/has-test $(VENV)/has-ray
	unshare -rn sh -c 'ip link set lo up && $(BIN)/pytest -q tests/test_ray.py'

test-install: $(VENV)/has-test
	SARDONYX_TEST_INSTALL=1 $(BIN)/pytest -q tests/test_install.py

# It needs an NVIDIA GPU. Without one it fails, where `make test` skips. ONNX Runtime's GPU build displaces the plain one.
test-gpu:
	$(MAKE) VENV=build/gpu build/gpu/has-bench-gpu
	SARDONYX_TEST_GPU=1 build/gpu/bin/pytest -q tests/cuda
	build/gpu/bin/python -m bench.gpu

# OpenVINO holds NumPy back, so it stays out of the tests' environment.
bench:
	$(MAKE) VENV=build/openvino build/openvino/has-bench
	build/openvino/bin/python -m bench models

$(VENV)/has-%: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

# An environment is made afresh if it is of another Python, or no longer works.
$(VENV)/pyvenv.cfg: $(if $(shell $(BIN)/pip$(VERSION:t=) --version 2>/dev/null),,FORCE)
	@$(PYTHON) --version 2>/dev/null | grep -qF 'Python $(VERSION:t=).' || { \
		echo 'This needs Python $(VERSION), and `$(PYTHON)` does not start it. Install it with your package manager,'; \
		echo 'with `uv python install $(VERSION)` or from python.org, or add PYTHON=/path/to/python.'; \
		exit 1; } >&2
	$(PYTHON) -m venv --clear $(VENV)
