PYTHON ?= python3
BIN := .venv/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-clients test-optimum test-ray test-install test-gpu bench

demo: .venv/has-compare
	$(BIN)/python -m examples.demo

test: .venv/has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto

test-clients: .venv/has-test .venv/has-clients
	$(BIN)/pytest -q tests/clients

# It holds other packages at old versions, so it has an environment of its own.
test-optimum:
	$(PYTHON) -m venv build/optimum
	build/optimum/bin/python -m pip install --quiet --editable '.[test,optimum]'
	build/optimum/bin/pytest -q tests/clients -k optimum

# Serve listens on every interface, so it runs where there is only loopback.
test-ray: .venv/has-test .venv/has-ray
	unshare -rn sh -c 'ip link set lo up && $(BIN)/pytest -q tests/test_ray.py'

test-install: .venv/has-test
	SARDONYX_TEST_INSTALL=1 $(BIN)/pytest -q tests/test_install.py

# It needs an NVIDIA GPU. Without one it fails, where `make test` skips. ONNX Runtime's GPU build displaces the plain one.
test-gpu:
	$(PYTHON) -m venv build/gpu
	build/gpu/bin/python -m pip install --quiet --editable '.[bench-gpu]'
	SARDONYX_TEST_GPU=1 build/gpu/bin/pytest -q tests/cuda
	build/gpu/bin/python -m bench.gpu

bench: .venv/has-bench
	$(BIN)/python -m bench models

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
