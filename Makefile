# Each target sets up what it needs in .venv. `make run` needs neither torch nor a compiler.
PYTHON ?= python3
PROMPT ?= Explain in three sentences why steel is stronger than iron.
BIN := .venv/bin

.PHONY: run test test-slow soak lint bench gpu-check

run: .venv/installed
	$(BIN)/wootz generate "$(PROMPT)"

test: .venv/installed-test
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile -m "not slow and not soak"

test-slow: .venv/installed-test
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile -m "slow and not soak"

# What takes too long for CI: 100,000 wrong calls, the checker on 20 seeds, and its model-sized cases on the GPU stand-ins.
soak: .venv/installed-test
	WOOTZ_SOAK=1 $(BIN)/pytest --numprocesses=auto \
		tests/cpu/test_wrong_calls.py tests/testing/test_no_false_alarms.py tests/gpu/*op_diff.py
	$(BIN)/pytest --numprocesses=auto -m soak

# It installs nothing: it takes .venv if there is one, and else the packages that $(PYTHON) has.
gpu-check:
	PYTHONPATH=src $(firstword $(wildcard $(BIN)/python) $(PYTHON)) tests/gpu/gpu_check.py gpu-check.json $(DEVICE)

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/wootz bench --save .venv/bench.json --plot docs/speed.svg
	$(BIN)/wootz bench --load .venv/bench.json --markdown > docs/measurements.md

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

# llama.cpp is compiled for this processor, so that it is a fair peer. That takes some minutes, once.
.venv/installed-%: .venv/installed
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
