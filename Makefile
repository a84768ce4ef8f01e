# Short names for the everyday jobs. Beneath them is plain CMake: see CMakePresets.json.

JOBS ?= $(shell nproc)
VENV := .venv/bin
PYTHON ?= python3
CXX_SOURCES = $(shell find include src c cli python tests examples bench -name '*.[ch]' -o -name '*.[ch]pp')

# Either system, which is Debian 12's packages, or conda-forge, which is an environment in .toolchain.
export WAVESMITH_TOOLCHAIN := $(shell WAVESMITH_TOOLCHAIN=$(WAVESMITH_TOOLCHAIN) scripts/choose-toolchain)
ifeq ($(WAVESMITH_TOOLCHAIN),conda-forge)
  export PATH := $(CURDIR)/.toolchain/bin:$(PATH)
  export CMAKE_TOOLCHAIN_FILE := $(CURDIR)/cmake/CondaForge.cmake
else ifneq ($(WAVESMITH_TOOLCHAIN),system)
  $(error There is no toolchain to build with)
endif

# pip compiles none of PyTorch, which saves a minute; without a cache of bytecode, each import of it would.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build demo demo-llm build-all wheel configure-all test-install test test-long test-sanitize fuzz test-gpu amd-report test-models performance lint format configure
.NOTPARALLEL:

# The libraries, and the command line at build/wavesmith.
build: configure
	cmake --build --preset release --parallel $(JOBS) --target wavesmith_cli wavesmith_runtime

demo: build
	build/wavesmith gemm --shape 512x512x512 --verify

# A language model answers a prompt, from bundles. It downloads 270 MB. LLM takes options, such as '--prompt "Hello"'.
demo-llm: build build/llm-venv/installed
	cmake --build --preset release --parallel $(JOBS) --target llm_compile llm llm_emulated
	build/llm-venv/bin/python examples/llm/chat.py $(LLM)

# Also the tests, the examples, and the Python package at build/python.
build-all: configure-all
	cmake --build --preset release --parallel $(JOBS)

# A manylinux_2_28 wheel for PYTHON, in dist/. One that is built by 3.12 or later serves all of those.
wheel:
	@scripts/install-dependencies wheel
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/build-wheel $(PYTHON)

test: build-all
	ctest --preset release --parallel $(JOBS)

# The same tests, with their sweeps run for much longer. The mutation run goes last, and shows its table.
test-long: build-all
	ctest --preset long --parallel $(JOBS) --exclude-regex '^mutation$$'
	ctest --preset long --tests-regex '^mutation$$' --verbose

# The library, the command line and the examples are built again. The C++ tests are only linked again.
test-sanitize: build-all
	@scripts/install-dependencies build sanitize
	cmake --preset sanitize
	cmake --build --preset sanitize --parallel $(JOBS)
	ctest --preset sanitize --parallel $(JOBS)

# libFuzzer on each parser in turn, for a minute. FUZZ takes parsers' names, and libFuzzer's options.
fuzz:
	@scripts/install-dependencies build sanitize
	cmake --preset fuzz
	cmake --build build-fuzz --parallel $(JOBS) --target wavesmith_fuzzer
	WAVESMITH_CACHE_DIR="$(CURDIR)/build-fuzz/cache" build-fuzz/tests/parsers/wavesmith_fuzzer build-fuzz/corpus $(FUZZ)

test-gpu: build-all
	PYTHON=$(VENV)/python scripts/test-gpu

# For the owner of an MI300 or MI355: every GPU test and the benchmarks, with the results in amd-report.txt.
amd-report: build-all
	$(VENV)/python scripts/amd_report.py

# Apart from `test`, because it downloads 320 MB.
test-models: build-all
	PYTHONPATH="$(CURDIR)/build/python" $(VENV)/pytest tests/frameworks/test_pretrained.py -m download

# pip installs the wheel, and then the last commit by its git URL. Apart from `test`, because each builds the library.
# conda-forge's Python is the one that runs on glibc 2.28.
test-install: PYTHON = $(CURDIR)/.toolchain/bin/python3
test-install: .venv/installed wheel
	@scripts/install-dependencies build
	PYTHON=$(PYTHON) $(VENV)/pytest tests/package -m install

# Measures on an NVIDIA GPU, and rewrites docs/performance.md. PERFORMANCE takes options, such as "--only llama".
performance: configure-all
	cmake --build --preset release --parallel $(JOBS) --target wavesmith_cli wavesmith_python llm_compile llm
	$(VENV)/python bench/performance.py $(PERFORMANCE)

# mypy reads the stubs, which are made from the built module.
lint: configure-all
	@scripts/install-dependencies lint
	cmake --build --preset release --parallel $(JOBS) --target wavesmith_python
	@clang-format-22 --dry-run --Werror $(CXX_SOURCES)
	$(VENV)/ruff format --check
	$(VENV)/ruff check
	$(VENV)/mypy
	$(VENV)/mypy build/python/wavesmith/*.py
	run-clang-tidy-22 -p build -j $(JOBS) -quiet '^(?!.*/nanobind/).*\.(cpp|cxx)$$'

format: .venv/installed
	@scripts/install-dependencies lint
	@clang-format-22 -i $(CXX_SOURCES)
	$(VENV)/ruff format

configure:
	@scripts/install-dependencies build
	cmake --preset release --log-level=NOTICE -DWAVESMITH_BUILD_PYTHON=OFF

# The Python packages come first, because nanobind and HIP's headers are among them.
configure-all: .venv/installed
	@scripts/install-dependencies build
	cmake --preset release --log-level=NOTICE -DWAVESMITH_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(CURDIR)/$(VENV)/python"

build/llm-venv/installed: examples/llm/requirements.txt
	@scripts/install-dependencies wheel
	python3 -m venv build/llm-venv
	build/llm-venv/bin/pip install --quiet --no-compile --requirement $<
	@touch $@

.venv/installed: requirements-dev.txt
	@scripts/install-dependencies test
	python3 -m venv .venv
	$(VENV)/pip install --quiet --no-compile --requirement requirements-dev.txt
	@touch $@
