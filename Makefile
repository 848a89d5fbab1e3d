# make            the library, the command and the header, in build/
# make install    copies them into PREFIX, by default /usr/local
# make wheel      a wheel for pip, in WHEELS, by default dist/
# make demo       a program that outgrows its device, without and with Spillway
# make test       the tests that need no GPU; TESTS="-k spill" passes options to pytest
# make test-extras      the slow ones that it leaves out; EXTRAS="sanitizers" picks among them
# make test-frameworks  real TensorFlow and JAX on NVIDIA's driver library; they are large
# make bench      Spillway beside RMM and CUB, on the simulator; BENCH="--help" lists the options
# make gpu-check  the tests that need a GPU; `make gpu-bundle` packs them where there is none
# make lint       formatting and static checks; `make format` and `make docs` mend what they can

BUILD := build
DEPS := build/deps
PYTHON := $(DEPS)/venv/bin/python
JOBS ?= $(shell nproc)
CXXFLAGS ?= -O2 -g
PREFIX ?= /usr/local
WHEELS ?= dist

COMMON_FLAGS := -std=c++20 -Wall -Wextra -Wno-missing-field-initializers -I. \
    -isystem $(DEPS)/cuda-include -isystem $(DEPS)/json-include -DJSON_NO_IO
COMPILE_FLAGS := $(COMMON_FLAGS) -fPIC -fvisibility=hidden -pthread -MMD -MP -fpch-preprocess

# Where ccache is installed, it serves every object whose sources and flags it has seen before.
CCACHE ?= $(shell command -v ccache)
export CCACHE_SLOPPINESS := pch_defines,time_macros,include_file_mtime,include_file_ctime
export CCACHE_DEPEND := true
COMPILE = $(CCACHE) $(CXX) $(COMPILE_FLAGS) $(CXXFLAGS)

objects = $(patsubst %.cpp,$(BUILD)/obj/%.o,$(1))

LIBRARY := $(BUILD)/lib/libspillway.so
LIBRARY_SOURCES := $(wildcard pools/*.cpp pools/*/*.cpp report/*/*.cpp interpose/*.cpp interpose/*/*.cpp)
LIBRARY_OBJECTS := $(call objects,$(LIBRARY_SOURCES))
PACKAGE := $(patsubst scripts/%,$(BUILD)/lib/python/%,$(wildcard scripts/spillway/*.*))
SHARED_FILES := $(addprefix $(BUILD)/share/spillway/,report.schema.json alerts.yml LICENSE NOTICE)
PRECOMPILED := $(BUILD)/obj/standard.h
OLD_GLIBC_CXX = $(firstword $(wildcard $(DEPS)/glibc-2.28/bin/*-g++))

.PHONY: all library install wheel wheel-by-pip demo test test-extras test-frameworks lint format docs clean
.DELETE_ON_ERROR:

all: library $(BUILD)/bin/spillway
library: $(LIBRARY) $(BUILD)/include/spillway.h $(SHARED_FILES)

$(DEPS)/cuda-include/cuda.h:
	@scripts/setup $(DEPS) build

# Parsing the standard headers would be over half of a build. The lint finds a missing include.
$(PRECOMPILED).gch: Makefile | $(DEPS)/cuda-include/cuda.h
	@mkdir -p $(@D)
	@printf '#include <%s>\n' algorithm atomic chrono deque functional list map memory mutex optional \
	    set shared_mutex span string thread vector > $(PRECOMPILED)
	@$(COMPILE) -x c++-header $(PRECOMPILED) -o $@

$(BUILD)/obj/%.o: %.cpp Makefile | $(PRECOMPILED).gch
	@mkdir -p $(@D)
	@echo "  CXX  $<"
	@$(COMPILE) $(OBJECT_FLAGS) -include $(PRECOMPILED) -c $< -o $@

# A preloaded library's thread-locals are laid out at start-up, so reaching them needs no call.
$(LIBRARY_OBJECTS): OBJECT_FLAGS += -ftls-model=initial-exec -ffunction-sections -fdata-sections

# The entry points start with no landing pad, so the library mustn't be marked as having them.
$(call objects,interpose/hooks/entry.cpp): OBJECT_FLAGS += \
    $(if $(findstring aarch64,$(shell $(CXX) -dumpmachine)),-mbranch-protection=none,-fcf-protection=return)

# -Bsymbolic makes the library's calls to its own exports stay inside it.
$(LIBRARY): $(LIBRARY_OBJECTS) interpose/exports.map
	@mkdir -p $(@D)
	@echo "  LINK $@"
	@$(CXX) $(CXXFLAGS) $(LDFLAGS) -shared -pthread -static-libstdc++ -static-libgcc \
	    -Wl,-soname,$(@F),--version-script=interpose/exports.map,--exclude-libs,ALL,-Bsymbolic \
	    -Wl,--gc-sections,--as-needed,-z,defs,-z,nodelete $(LIBRARY_OBJECTS) -ldl -o $@

$(BUILD)/lib/python/%: scripts/%
	@install -D -m 644 $< $@

$(BUILD)/bin/spillway: $(BUILD)/obj/launcher $(PACKAGE) | $(BUILD)/lib/spillway/prometheus_client
	@install -D $< $@

$(BUILD)/obj/launcher: scripts/launcher.c scripts/launcher.py
	@mkdir -p $(@D)
	@$(CXX) -x c -O2 -s -Wall -Wextra $< -o $@
	@python3 -c 'import sys, zipfile; zipfile.ZipFile(sys.argv[1], "a").writestr("__main__.py", sys.stdin.read())' \
	    $@ < scripts/launcher.py

# Where these can't be downloaded, the command looks for them among Python's own packages.
$(BUILD)/lib/spillway/prometheus_client: | $(DEPS)/cuda-include/cuda.h
	@scripts/setup $(DEPS) command
	@if [ -d $(DEPS)/command ]; then \
	    install -D -m 644 -t $(BUILD)/lib/python/spillway \
	        $(DEPS)/command/plotly/package_data/plotly.min.js && \
	    mkdir -p $(@D) && cp -r $(DEPS)/command/rich* $(DEPS)/command/prometheus_client* $(@D); fi

$(BUILD)/share/spillway/%: %
	@install -D -m 644 $< $@

$(BUILD)/share/spillway/%: docs/%
	@install -D -m 644 $< $@

$(BUILD)/include/spillway.h: interpose/spillway.h
	@install -D -m 644 $< $@

include tests/programs.mk
include tests/bench/programs.mk
include tests/pytorch/programs.mk
include tests/variants.mk
include tests/gpu/programs.mk

# The paths go through the environment, where they need no quoting.
install: export PREFIX := $(PREFIX)
install:
	@$(MAKE) -s -j$(JOBS) all
	@scripts/install $(BUILD) "$$PREFIX" "$$DESTDIR"

# With the compiler for an old glibc the wheel suits more machines. Set-up may only now fetch that.
WHEEL_CXX = $(or $(if $(filter default,$(origin CXX)),$(abspath $(OLD_GLIBC_CXX))),$(CXX))
wheel:
	@scripts/setup $(DEPS) wheel
	@$(MAKE) -s wheel-by-pip
wheel-by-pip:
	CXX='$(WHEEL_CXX)' $(PYTHON) -m pip wheel --no-deps -w '$(WHEELS)' .

demo:
	@scripts/setup $(DEPS) demo
	@$(MAKE) -s -j$(JOBS) all $(DEMO_PROGRAMS)
	@scripts/demo $(BUILD)

# Each is a marker of pytest's, with what it needs built.
ALL_EXTRAS := faults sanitizers platforms installing gpu_rehearsal
EXTRAS ?= $(ALL_EXTRAS)
NEEDS_sanitizers := variant-thread variant-address
NEEDS_platforms := platforms
any_of = $(subst $() , or ,$(strip $(1)))

test:
	@scripts/setup $(DEPS) test
	@$(MAKE) -s -j$(JOBS) all $(TEST_PROGRAMS)
	@$(PYTHON) -m pytest -n $(JOBS) -m 'not ($(call any_of,$(ALL_EXTRAS)))' $(TESTS)

test-extras:
	$(if $(filter-out $(ALL_EXTRAS),$(or $(EXTRAS),none)),$(error EXTRAS takes any of: $(ALL_EXTRAS)))
	@scripts/setup $(DEPS) extras
	@$(MAKE) -s -j$(JOBS) all $(TEST_PROGRAMS) $(foreach each,$(EXTRAS),$(NEEDS_$(each)))
	$(if $(filter gpu_rehearsal,$(EXTRAS)),@$(MAKE) -s gpu-bundle)
	@$(PYTHON) -m pytest -n $(JOBS) -m '$(call any_of,$(EXTRAS))' $(TESTS)

test-frameworks:
	@scripts/setup $(DEPS) frameworks
	@$(MAKE) -s -j$(JOBS) all
	@$(PYTHON) -m pytest tests/frameworks/check_frameworks.py $(TESTS)

NATIVE_FILES := $(shell find interpose pools report scripts tests -name '*.h' -o -name '*.cpp' -o \
    -name '*.c' -o -name '*.cu')

# From version 22 on it skips the system's headers, which makes it quicker.
TIDY = $$(command -v clang-tidy-22 || echo clang-tidy)

lint:
	@scripts/setup $(DEPS) lint
	@clang-format --dry-run -Werror $(NATIVE_FILES)
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	shellcheck scripts/setup scripts/install scripts/demo tests/gpu/pack .ci/*
	@if [ -d $(DEPS)/biome ]; then $(DEPS)/biome/bin/biome lint --error-on-warnings scripts/spillway/page.js; \
	    else echo 'lint: page.js is left out, as Biome could not be fetched'; [ -z "$$CI" ]; fi
	$(TIDY) --quiet $(filter %.c,$(NATIVE_FILES)) -- -fno-caret-diagnostics -Iinterpose
	@echo "clang-tidy on every C++ file"
	@printf '%s\n' $(filter %.cpp %.cu,$(NATIVE_FILES)) | \
	    xargs -P $(JOBS) -I {} $(TIDY) --quiet {} -- -x c++ -fno-caret-diagnostics $(COMMON_FLAGS) \
	    $(PEER_FLAGS) -isystem $(GPU_CUDA)/include -isystem $(GPU_CUDA)/include/cccl \
	    -DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP

format:
	@scripts/setup $(DEPS) lint
	@clang-format -i $(NATIVE_FILES)
	@$(PYTHON) -m ruff format

# From stdin, so that the script imports the built package rather than its source.
docs: all
	@PYTHONPATH=$(BUILD)/lib/python python3 - docs/settings.md < scripts/write_settings_doc.py

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
