# Short names for the everyday jobs. Beneath them is plain CMake: see CMakePresets.json.

JOBS ?= $(shell nproc)
VENV := .venv/bin
CXX_SOURCES = $(shell find include src cli tests examples bench -name '*.cpp' -o -name '*.hpp')

.PHONY: build demo build-all test test-long test-sanitize test-gpu amd-report test-gpt2 performance lint format configure
.NOTPARALLEL:

# The library, and the command line at build/wavesmith.
build: configure
	cmake --build --preset release --parallel $(JOBS) --target wavesmith_cli

demo: build
	build/wavesmith gemm --shape 512x512x512 --verify

build-all: configure
	cmake --build --preset release --parallel $(JOBS)

# The Python packages come first, because HIP's headers are among them.
test: .venv/installed build-all
	ctest --preset release --parallel $(JOBS)

# The same tests, with their sweeps run for much longer. The mutation run goes last, and shows its table.
test-long: .venv/installed build-all
	ctest --preset long --parallel $(JOBS) --exclude-regex '^mutation$$'
	ctest --preset long --tests-regex '^mutation$$' --verbose

# The library, the command line and the examples are built again. The C++ tests are only linked again.
test-sanitize: .venv/installed build-all
	@scripts/install-dependencies build sanitize
	cmake --preset sanitize
	cmake --build --preset sanitize --parallel $(JOBS)
	ctest --preset sanitize --parallel $(JOBS)

test-gpu: .venv/installed build-all
	PYTHON=$(VENV)/python scripts/test-gpu

# For the owner of an MI300 or MI355: every GPU test and the benchmarks, with the results in amd-report.txt.
amd-report: .venv/installed build-all
	$(VENV)/python scripts/amd_report.py

# Apart from `test`, because it downloads 550 MB.
test-gpt2: build .venv/installed
	$(VENV)/pytest examples/gpt2 -m download

# On an NVIDIA GPU. PYTHON must have PyTorch and Triton.
PYTHON ?= python3
performance: configure
	cmake --build --preset release --parallel $(JOBS) --target wavesmith_cli bench_bridge
	$(PYTHON) bench/performance.py

lint: .venv/installed configure
	@scripts/install-dependencies lint
	@clang-format-22 --dry-run --Werror $(CXX_SOURCES)
	$(VENV)/ruff format --check
	$(VENV)/ruff check
	$(VENV)/mypy
	run-clang-tidy-22 -p build -j $(JOBS) -quiet '\.(cpp|cxx)$$'

format: .venv/installed
	@scripts/install-dependencies lint
	@clang-format-22 -i $(CXX_SOURCES)
	$(VENV)/ruff format

configure:
	@scripts/install-dependencies build
	cmake --preset release --log-level=NOTICE

.venv/installed: requirements-dev.txt examples/gpt2/requirements.txt
	@scripts/install-dependencies test
	python3 -m venv .venv
	$(VENV)/pip install --quiet --requirement requirements-dev.txt
	@touch $@
