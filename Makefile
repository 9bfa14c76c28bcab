# Each target sets up what it needs in .venv. `make run` needs neither torch nor a compiler, and `make test` no compiler.
PYTHON ?= python3
PROMPT ?= Explain in three sentences why steel is stronger than iron.
RESULTS ?= gpu-check.json
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --editable
# llama.cpp is compiled for this processor, so that it is a fair peer. That takes some minutes, once.
LLAMA_CPP := -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF '-DCMAKE_PROJECT_INCLUDE=$(CURDIR)/.ci/llama.cmake'
# A worker that runs out of tests takes half of another's. The workers fill the cores, so no library's threads may spin.
# The tests start hundreds of Pythons, which would each compile wootz again where bytecode is not kept.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
	$(BIN)/pytest --numprocesses=auto --dist=worksteal

.PHONY: run serve test test-slow soak lint bench gpu-check

run: .venv/installed
	$(BIN)/wootz generate "$(PROMPT)"

serve: .venv/installed-serve
	$(BIN)/wootz serve

test: .venv/installed-test
	$(PYTEST) --maxprocesses=4 -m "not slow and not soak" --ignore=tests/gpu

test-slow: .venv/installed-test-slow
	$(PYTEST) --maxprocesses=4 -m "slow and not soak"

soak: .venv/installed-soak
	$(PYTEST) -m soak

# It installs nothing: it takes .venv if there is one, and else the packages that $(PYTHON) has.
gpu-check:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(firstword $(wildcard $(BIN)/python) $(PYTHON)) \
		tests/gpu/gpu_check.py "$(RESULTS)" $(DEVICE)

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
	$(INSTALL) .
	@touch $@

.venv/installed-%: .venv/installed
	CMAKE_ARGS="$(LLAMA_CPP)" $(INSTALL) ".[$*]"
	@touch $@
