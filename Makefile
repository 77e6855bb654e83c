# `make demo`, `make test` and `make bench` each do all their own set-up, on Debian or Ubuntu.

# Python 3.10 or later, from which the virtual environment is made.
PYTHON ?= python3
VENV ?= .venv
# One CMake tree serves the extension and the C++ tests.
BUILD ?= build/make
JOBS ?= $(shell nproc)

# The tests compile the CUDA kernels wherever nvcc is; the rest only if a GPU can run them.
found = $(if $(shell command -v $(1)),$(2),OFF)
NVCC_FOUND := $(call found,nvcc,ON)
SPRAT_CUDA ?= $(if $(TESTING),$(NVCC_FOUND),$(call found,nvidia-smi,$(NVCC_FOUND)))
TESTING := $(filter test lint,$(MAKECMDGOALS))

CLANG ?= clang++
FUZZERS ?= safetensors config dialects
FUZZ_FLAGS ?= -max_total_time=1200

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
# A model this small loses its thread at 4 bits. Leave it empty for a quantized checkpoint.
QUANTIZE ?= int8-g32

PACKAGES := cmake g++ libfmt-dev libgmock-dev libgtest-dev libpcre2-dev ninja-build \
  nlohmann-json3-dev
# libFuzzer is clang's.
PACKAGES += $(if $(filter test fuzz sanitize-quick,$(MAKECMDGOALS)),clang libclang-rt-dev libomp-dev)
# Debian's own Python comes without these parts.
PACKAGES += $(if $(filter-out /usr/bin/%,$(shell command -v $(PYTHON))),,python3-dev python3-venv)
# On x86, the tests also run the Arm kernels under emulation.
CROSS := $(filter x86_64,$(shell uname -m))
PACKAGES += $(if $(and $(CROSS),$(filter test test-arm,$(MAKECMDGOALS))),g++-aarch64-linux-gnu qemu-user)
# Modules are compiled when first imported, which is a fraction of them, and must then stay so.
unexport PYTHONDONTWRITEBYTECODE
BIN := $(VENV)/bin
CTEST = ctest --output-on-failure --no-tests=error --parallel $(JOBS) --test-dir
PIP := $(BIN)/python -m pip install --no-compile
SGLANG_VENV := build/sglang
SGLANG_PIP := $(SGLANG_VENV)/bin/python -m pip install --no-compile --quiet
SOURCES = $(shell find $(wildcard include src python tests examples bench) \
  -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

# clang cannot read nvcc's flags, so CUDA files get their own.
CUDA_ROOT = $(realpath $(dir $(realpath $(shell command -v nvcc)))..)
CUDA_TIDY_FLAGS = -std=c++20 -I$(CURDIR)/src -I$(CURDIR)/include --cuda-path=$(CUDA_ROOT) \
  -isystem $(CUDA_ROOT)/include/cccl --cuda-gpu-arch=sm_90a --cuda-host-only -nocudalib

.PHONY: demo test test-arm test-sglang bench lint format install packages clean
.PHONY: fuzz sanitize sanitize-quick sanitize-threads
.NOTPARALLEL:

demo: install
	$(BIN)/sprat run $(MODEL) "$(PROMPT)" --max-tokens 120 $(QUANTIZE:%=--quantize %)

test: lint sanitize-quick $(if $(CROSS),test-arm)
	$(CTEST) $(BUILD)
	SPRAT_BUILD=$(BUILD) $(BIN)/python -m pytest $(PYTEST_FLAGS)

# Builds the targets $(3) in the tree $(BUILD)-$(1), with the CMake options $(2).
instrumented = cmake -S . -B $(BUILD)-$(1) -G Ninja --log-level=WARNING -DSPRAT_CUDA=OFF \
  -DSPRAT_TESTS=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-O1 $(2) \
  && cmake --build $(BUILD)-$(1) --parallel $(JOBS) --target $(3)
ASAN := -DSPRAT_SANITIZE=address,undefined
FUZZING := $(ASAN) -DSPRAT_FUZZ=ON -DCMAKE_CXX_COMPILER=$(CLANG)
# Runs each fuzzer on the corpus in the folder $(1), with libFuzzer's flags $(2).
run_fuzzers = $(PYTHON) tests/fuzz/seeds.py $(1) && printf '%s\n' $(FUZZERS) | \
  xargs -P $(JOBS) -I NAME env $(BUILD)-fuzz/tests/fuzz/NAME_fuzzer $(1)/NAME -dict=$(1)/dictionary \
  -artifact_prefix=$(1)/NAME- -max_len=4096 -timeout=120 -print_final_stats=1 $(2)

fuzz: packages
	$(call instrumented,fuzz,$(FUZZING),$(FUZZERS:%=%_fuzzer))
	$(call run_fuzzers,$(BUILD)-fuzz/corpus,$(FUZZ_FLAGS))

# All that reads or writes a model's files. The vector kernels would take minutes to instrument.
sanitize-quick: packages
	$(call instrumented,quick,$(ASAN) -DSPRAT_SIMD=OFF,checkpoint_test tools_test)
	$(BUILD)-quick/tests/cpp/checkpoint/checkpoint_test --gtest_brief=1
	$(BUILD)-quick/tests/cpp/tools/tools_test --gtest_brief=1
	$(call instrumented,fuzz,$(FUZZING),$(FUZZERS:%=%_fuzzer))
	rm -rf $(BUILD)-fuzz/seeds
	$(call run_fuzzers,$(BUILD)-fuzz/seeds,-seed=1 -runs=20000 -verbosity=0)

sanitize: packages
	$(call instrumented,asan,$(ASAN),all)
	$(CTEST) $(BUILD)-asan

# Every instruction set runs under the same schedules, so the scalar kernels stand for all.
sanitize-threads: packages
	$(call instrumented,tsan,-DSPRAT_SANITIZE=thread -DSPRAT_SIMD=OFF,all)
	TSAN_OPTIONS=die_after_fork=0 $(CTEST) $(BUILD)-tsan --exclude-regex FollowsOpenMp

test-arm: | packages
	cmake -S tests/arm -B $(BUILD)-arm -G Ninja
	cmake --build $(BUILD)-arm --parallel $(JOBS)
	$(CTEST) $(BUILD)-arm

# SGLang pins its own torch, and most of what it depends on needs a GPU.
test-sglang: $(SGLANG_VENV)/.sglang
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(SGLANG_PIP) --no-deps --no-build-isolation --editable . \
	  -Cbuild-dir=$(SGLANG_VENV)/build -Ccmake.define.SPRAT_CUDA=OFF
	$(SGLANG_VENV)/bin/python -m pytest tests/sglang $(PYTEST_FLAGS)

$(SGLANG_VENV)/.sglang: pyproject.toml | packages
	$(PYTHON) -m venv --clear $(SGLANG_VENV)
	$(SGLANG_PIP) 'pip>=25.1'
	$(SGLANG_PIP) --group build --group sglang-on-cpu
	$(SGLANG_PIP) --no-deps --group sglang
	@touch $@

bench: install
	$(BIN)/python bench/linear.py $(BENCH_FLAGS)
	$(BIN)/python bench/moe.py $(BENCH_FLAGS)

# clang-tidy takes omp.h from the compiler that builds the library.
lint: install $(VENV)/.test
	@echo clang-format; $(BIN)/clang-format --dry-run --Werror $(SOURCES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/python -m mypy
	$(BIN)/python $(BIN)/run-clang-tidy.py -clang-tidy-binary $(BIN)/clang-tidy -p $(BUILD) \
	  -j $(JOBS) -quiet -extra-arg=-idirafter$(shell $(CXX) -print-file-name=include) \
	  '^(?!.*/(_deps|site-packages)/).*\.(cpp|cxx)$$'
ifeq ($(SPRAT_CUDA),ON)
	ls $(filter %.cu,$(SOURCES)) $(BUILD)/src/cuda/wgmma_0.cu | xargs -P $(JOBS) -I FILE \
	  $(BIN)/clang-tidy -quiet --config-file=.clang-tidy FILE -- $(CUDA_TIDY_FLAGS)
endif

format: $(VENV)/.test
	$(BIN)/clang-format -i $(SOURCES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# An editable install: Python sources are used in place, and only changed C++ is built again.
install: $(VENV)/.build
	@echo "Building sprat with CUDA $(SPRAT_CUDA). The first build takes minutes."
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PIP) --no-build-isolation --editable . \
	  $(if $(wildcard $(BIN)/sprat),--quiet) \
	  -Cbuild-dir=$(BUILD) -Ccmake.define.SPRAT_CUDA=$(SPRAT_CUDA) \
	  $(foreach option,TESTS WERROR,-Ccmake.define.SPRAT_$(option)=$(if $(TESTING),ON,OFF))

$(VENV)/.build $(VENV)/.test: $(VENV)/.%: pyproject.toml | $(VENV)/pyvenv.cfg packages
	$(PIP) --quiet 'pip>=25.1'
	$(PIP) --quiet --group $*
	@touch $@

$(VENV)/pyvenv.cfg: | packages
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit( \
	  "sprat needs Python 3.10 or later: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

packages:
	@command -v dpkg-query >/dev/null || exit 0; \
	missing=$$(for name in $(PACKAGES); do \
	  dpkg-query -W -f '$${Status}' $$name 2>/dev/null | grep -q 'ok installed' || echo $$name; \
	done); \
	[ -n "$$missing" ] || exit 0; \
	root=$$([ $$(id -u) = 0 ] || echo sudo); \
	set -x; $$root apt-get update -qq && \
	$$root env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends $$missing

clean:
	rm -rf $(BUILD) $(addprefix $(BUILD)-,arm asan fuzz quick tsan)
