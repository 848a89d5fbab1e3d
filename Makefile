# make            the library, the command and the header, in build/
# make install    copies them into PREFIX, by default /usr/local
# make wheel      a wheel for pip, in WHEELS, by default dist/
# make demo       a program that outgrows its device, without and with Spillway
# make test       the quick tests, which need no GPU; TESTS="-k spill" passes options to pytest
# make test-clients  the tests that need real programs, such as PyTorch and Chromium
# make test-extras   the slow ones that those two leave out; EXTRAS="sanitizers" picks among them
# make bench      Spillway beside RMM and CUB, on the simulator; BENCH="--help" lists the options
# make speeds     the modelled speeds of spilled jobs; SPEEDS="--help" lists the options
# make gpu-check  the tests that need a GPU; `make gpu-bundle` packs them where there is none
# make lint       formatting and static checks; `make format` and `make docs` mend what they can

BUILD := build
DEPS := build/deps
PYTHON := $(DEPS)/venv/bin/python
JOBS ?= $(shell nproc)
PREFIX ?= /usr/local
WHEELS ?= dist

LIBRARY := $(BUILD)/lib/libspillway.so
LIBRARY_SOURCES := $(wildcard pools/*.cpp pools/*/*.cpp report/*/*.cpp interpose/*/*.cpp interpose/hooks/*/*.cpp)
PACKAGE := $(patsubst scripts/%,$(BUILD)/lib/python/%,$(filter-out %.pyc,$(wildcard scripts/spillway/*.* scripts/spillway/*/*.*)))
SHARED_FILES := $(addprefix $(BUILD)/share/spillway/,report.schema.json alerts.yml LICENSE NOTICE)
OLD_GLIBC_CXX = $(firstword $(wildcard $(DEPS)/glibc-2.28/bin/*-g++))

.PHONY: all library install wheel wheel-by-pip demo test test-clients test-extras lint format docs clean
.DELETE_ON_ERROR:

all: library $(BUILD)/bin/spillway
library: $(LIBRARY) $(BUILD)/include/spillway.h $(SHARED_FILES)

$(DEPS)/cuda-include/cuda.h:
	@scripts/setup $(DEPS) build

include scripts/compile.mk

WRAPS = $(shell sed -n 's/^WRAP(\(.*\))$$/-Wl,--wrap=\1/p' interpose/hooks/libc/cancellation_points.cpp)

# -Bsymbolic makes the library's calls to its own exports stay inside it. Without `-z now`, the first
# call of each function would save all the processor's registers on a stack that may be small.
LINK_LIBRARY = mkdir -p $(@D) && echo "  LINK $@" && \
    $(CXX) $(CXXFLAGS) $(LDFLAGS) -shared -pthread -static-libstdc++ -static-libgcc \
    -Wl,-soname,$(@F),--version-script=interpose/loader/exports.map,--exclude-libs,ALL,-Bsymbolic \
    -Wl,--gc-sections,--as-needed,-z,defs,-z,nodelete,-z,now $(WRAPS) $(filter %.o,$^) -ldl -o $@
$(LIBRARY): $(LIBRARY_OBJECTS) interpose/loader/exports.map
	@$(LINK_LIBRARY)

$(BUILD)/lib/python/%: scripts/%
	@install -D -m 644 $< $@

# A module that has been moved or deleted in the sources mustn't stay behind, and be installed.
BUILT_MODULES = $(wildcard $(addprefix $(BUILD)/lib/python/spillway/,*.py */*.py page.*))
$(BUILD)/bin/spillway: $(BUILD)/obj/launcher $(PACKAGE) | $(BUILD)/lib/spillway/prometheus_client
	@rm -f $(filter-out $(PACKAGE),$(BUILT_MODULES))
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

$(BUILD)/include/spillway.h: interpose/api/spillway.h
	@install -D -m 644 $< $@

include tests/programs.mk
include tests/bench/programs.mk
include tests/pytorch/programs.mk
-include tests/real_programs/programs.mk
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
ALL_EXTRAS := long_runs faults sanitizers platforms installing gpu_rehearsal verdicts frameworks
EXTRAS ?= $(ALL_EXTRAS)
NEEDS_sanitizers := variant-thread variant-address
NEEDS_platforms := platforms
NEEDS_installing := stand-ins
NEEDS_gpu_rehearsal := stand-ins
NEEDS_verdicts := stand-ins
any_of = $(subst $() , or ,$(strip $(1)))

# Each worker loads every test module, so Python may keep their bytecode whatever the caller has set.
WORKERS ?= $(JOBS)
PYTEST = PYTHONDONTWRITEBYTECODE= $(PYTHON) -m pytest -n $(WORKERS) --dist worksteal

test:
	@scripts/setup $(DEPS) test
	@$(MAKE) -s -j$(JOBS) all $(TEST_PROGRAMS)
	@$(PYTEST) -m 'not ($(call any_of,clients $(ALL_EXTRAS)))' $(TESTS)

test-clients:
	@scripts/setup $(DEPS) test-clients
	@$(MAKE) -s -j$(JOBS) all $(TEST_PROGRAMS) $(CLIENT_PROGRAMS)
	@$(PYTEST) -m 'clients and not ($(call any_of,$(ALL_EXTRAS)))' $(TESTS)

test-extras:
	$(if $(filter-out $(ALL_EXTRAS),$(or $(EXTRAS),none)),$(error EXTRAS takes any of: $(ALL_EXTRAS)))
	@scripts/setup $(DEPS) extras
	@$(MAKE) -s -j$(JOBS) all $(TEST_PROGRAMS) $(foreach each,$(EXTRAS),$(NEEDS_$(each)))
	$(if $(filter gpu_rehearsal,$(EXTRAS)),@$(MAKE) -s gpu-bundle)
	@$(PYTEST) -m '$(call any_of,$(EXTRAS))' $(TESTS)

NATIVE_FILES := $(shell find interpose pools report scripts tests -name '*.h' -o -name '*.cpp' -o \
    -name '*.c' -o -name '*.cu')

# From version 22 on clang-tidy skips the system's headers, which makes it quicker.
TIDY = $(PYTHON) scripts/tidy.py --jobs $(JOBS) --program $$(command -v clang-tidy-22 || echo clang-tidy)

lint:
	@scripts/setup $(DEPS) lint
	@clang-format --dry-run -Werror $(NATIVE_FILES)
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	shellcheck scripts/setup scripts/requirements/list scripts/install scripts/demo tests/gpu/pack .ci/*
	@if [ -d $(DEPS)/biome ]; then $(DEPS)/biome/bin/biome lint --error-on-warnings scripts/spillway/render/page.js; \
	    else echo 'lint: page.js is left out, as Biome could not be fetched'; [ -z "$$CI" ]; fi
	@$(TIDY) $(filter %.c,$(NATIVE_FILES)) -- -fno-caret-diagnostics -Iinterpose/api
	@$(TIDY) $(filter %.cpp %.cu,$(NATIVE_FILES)) -- -x c++ -fno-caret-diagnostics $(COMMON_FLAGS) \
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
