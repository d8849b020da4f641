# Every target does its own set-up, into .venv and build. They need python3, make and a C++20 compiler, and build the
# CUDA kernels wherever nvcc is on the PATH.
#
#   make demo [MODEL=name or folder]   compress a small language model to 2:4 and run it beside dense
#   make test [PYTEST_ARGS=...]        the C++ and Python tests
#   make lint                          clang-format, clang-tidy, ruff and mypy
#   make sanitize                      the small GPU tests under compute-sanitizer
#   make sanitize-cpu [SANITIZERS=...] the C++ tests under address,undefined, or under thread
#   make fuzz [FUZZ_SECONDS=60]        libFuzzer on the C++ validators
#   make test-aarch64                  the C++ tests, cross-compiled and under qemu
#   make measure [RUNS=...]            run the benchmarks behind the docs' tables, and keep their JSON
#   make figures                       rewrite those tables and the chart from the JSON
#   make build [CMAKE_ARGS=...]        only the library, and the command .venv/bin/nullskip
#   make clean                         remove what was built, but keep .venv

PYTHON ?= python3
TORCH ?= torch==2.11.*
CLANG_FORMAT ?= clang-format-14
CLANG_TIDY ?= clang-tidy-22
SANITIZERS ?= address,undefined
FUZZ_SECONDS ?= 60
GTEST_SOURCE ?= /usr/src/googletest

BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

# The demo gets this as text: make does not expand it, and the shell sees it only as a quoted variable.
override MODEL := $(value MODEL)
export MODEL

HAVE_GTEST = $(shell $(CXX) -E -x c++ -include gtest/gtest.h /dev/null >/dev/null 2>&1 && echo ON || echo OFF)
CXX_FILES = $(shell find include src tests $(wildcard examples) -regex '.*\.\(h\|c\|cpp\|cuh\|cu\|inc\)' | sort)

.PHONY: build demo test lint lint-python lint-cpp sanitize sanitize-cpu fuzz test-aarch64 measure figures clean
.NOTPARALLEL:

# The editable install leaves the library to the target below, which builds only what has changed.
.venv/installed: pyproject.toml
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install '$(TORCH)' --editable '.[dev]' --config-settings=wheel.cmake=false
	touch $@

.DEFAULT_GOAL := build
build: .venv/installed
	.venv/bin/cmake -S . -B build -G Ninja -DNULLSKIP_TESTS=$(HAVE_GTEST) $(CMAKE_ARGS)
	.venv/bin/cmake --build build --target nullskip
	.venv/bin/cmake --install build --prefix python --component python

demo: build
	.venv/bin/python -m nullskip.demo $${MODEL:+"--model=$$MODEL"}

test: build
	$(if $(filter ON,$(HAVE_GTEST)),.venv/bin/cmake --build build && .venv/bin/ctest --test-dir build --output-on-failure --no-tests=error)
	.venv/bin/python -m pytest $(PYTEST_ARGS)
	@$(if $(filter OFF,$(HAVE_GTEST)),echo 'Skipped the C++ tests: they need GoogleTest (on Debian and Ubuntu: libgtest-dev).')

lint: lint-python lint-cpp

lint-python: .venv/installed
	.venv/bin/ruff format --check .
	.venv/bin/ruff check .
	.venv/bin/mypy

lint-cpp:
	@$(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)
	@CLANG_TIDY='$(CLANG_TIDY)' .ci/tidy $(CXX_FILES)

# Without torch's cache every tensor is an allocation of its own, so that the sanitizer sees an access past its end.
sanitize: build
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --num-cuda-barriers 512 $(SANITIZER_ARGS) \
	  .venv/bin/python -m pytest -m sanitize $(PYTEST_ARGS)

# $(call test_without_cuda,folder,CMake's arguments)
define test_without_cuda
	.venv/bin/cmake -S . -B 'build/$(1)' -G Ninja -DNULLSKIP_CUDA=OFF -DNULLSKIP_TESTS=ON $(2)
	.venv/bin/cmake --build 'build/$(1)' --target nullskip_tests
	.venv/bin/ctest --test-dir 'build/$(1)' --output-on-failure --no-tests=error
endef

COMMA := ,
SANITIZED_FLAGS = -Og -g1 -fsanitize=$(SANITIZERS) -fno-sanitize-recover=all

sanitize-cpu: .venv/installed
	$(call test_without_cuda,$(subst $(COMMA),-,$(SANITIZERS)),-DCMAKE_BUILD_TYPE=None '-DCMAKE_CXX_FLAGS=$(SANITIZED_FLAGS)')

fuzz: .venv/installed
	tests/fuzz/run '$(FUZZ_SECONDS)'

# On Debian it needs g++-aarch64-linux-gnu, qemu-user and googletest.
test-aarch64: .venv/installed
	$(call test_without_cuda,aarch64,--toolchain cmake/aarch64.cmake '-DNULLSKIP_GTEST_SOURCE=$(GTEST_SOURCE)')

measure: build
	PYTHONPATH=docs .venv/bin/python -m figures.measure $(RUNS)

figures: build
	PYTHONPATH=docs .venv/bin/python -m figures.render

clean:
	rm -rf build dist python/nullskip/libnullskip.so
