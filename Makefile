# Each target first installs what it needs into $(VENV). They need Python 3.11 or later and a C++17 compiler.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= auto

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# pip would spend minutes on the bytecode of modules that are never imported, so the first import writes it.
unexport PYTHONDONTWRITEBYTECODE

BUILD_INPUTS := pyproject.toml setup.py CMakeLists.txt $(shell find csrc -type f)
CXX_SOURCES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
# The test processes share the cores, so a thread that waited by spinning would hold up another's work.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal

.PHONY: demo test test-native test-interpreter test-exhaustive lint format docs bench sanitize gpu-proof check-install check-neon

demo: $(VENV)/installed-train
	$(BIN)/tilefuse demo

test: test-native test-interpreter

test-native: $(VENV)/installed-dev
	$(PYTEST)

# The same tests of the ops, on the Triton kernels.
test-interpreter: $(VENV)/installed-dev
	TILEFUSE_BACKEND=triton TRITON_INTERPRET=1 $(PYTEST) -p tests.kernels.quick_interpreter \
		tests/ops tests/kernels tests/nn/test_chainzrule.py tests/views/test_render_views.py tests/views/test_draw_views.py

# Compiles the Triton kernels for the pairs of dtype and GPU that `make test` leaves out.
test-exhaustive: $(VENV)/installed-dev
	$(PYTEST) -m exhaustive tests/kernels/test_compile.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

# The manual, in build/site. A broken link or a malformed docstring fails it.
docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/installed-dev
	$(BIN)/tilefuse bench --json benchmarks/results/cpu.json --markdown benchmarks/results/cpu.md \
		--plot benchmarks/results/cpu.png
	$(BIN)/python benchmarks/headline.py
	$(BIN)/python -m benchmarks.pages --markdown benchmarks/results/pages.md

# The ops' tests on a separate build with AddressSanitizer and UndefinedBehaviorSanitizer, for GCC on Linux.
# Python is built with neither, so their runtime is preloaded, and its own leaks are not reported.
SANITIZED := $(abspath build/sanitized)
sanitize: EMULATE = $(shell grep -q avx512vl /proc/cpuinfo && echo OFF || echo ON)
sanitize: $(VENV)/installed-dev
	CMAKE_ARGS="-DTILEFUSE_SANITIZE=ON -DTILEFUSE_EMULATE_AVX512=$(EMULATE) -DTILEFUSE_CUDA=OFF" \
		$(BIN)/pip install -q --no-deps --upgrade --target $(SANITIZED) .
	PYTHONPATH=$(SANITIZED) ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(PYTEST) --capture=sys tests/ops tests/views \
		--ignore tests/ops/promises/test_compile.py --ignore tests/ops/promises/test_memory.py

# Installs nothing, so that it works with no network.
gpu-proof:
	$(PYTHON) scripts/gpu_proof.py

# These two make environments of their own: see docs/install.md.
check-install:
	PYTHON=$(PYTHON) scripts/check_install.sh

check-neon:
	PYTHON=$(PYTHON) scripts/check_neon.sh build/neon

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-train: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --no-compile --editable ".[train]"
	touch $@

$(VENV)/installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --no-compile --editable ".[test,lint,docs]"
	touch $@ $(VENV)/installed-train
