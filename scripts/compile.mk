# How a C++ file becomes an object. Included by the top-level Makefile.

CXXFLAGS ?= -O2 -g
COMMON_FLAGS := -std=c++20 -Wall -Wextra -Wno-missing-field-initializers -I. \
    -isystem $(DEPS)/cuda-include -isystem $(DEPS)/json-include -DJSON_NO_IO
COMPILE_FLAGS := $(COMMON_FLAGS) -fPIC -fvisibility=hidden -pthread -MMD -MP -fpch-preprocess

# Where ccache is installed, it serves every object whose sources and flags it has seen before.
CCACHE ?= $(shell command -v ccache)
export CCACHE_SLOPPINESS := pch_defines,time_macros,include_file_mtime,include_file_ctime
export CCACHE_DEPEND := true
COMPILE = $(CCACHE) $(CXX) $(COMPILE_FLAGS) $(CXXFLAGS)

objects = $(patsubst %.cpp,$(BUILD)/obj/%.o,$(1))

LIBRARY_OBJECTS := $(call objects,$(LIBRARY_SOURCES))
PRECOMPILED := $(BUILD)/obj/standard.h

# Parsing the standard headers would be over half of a build. The lint finds a missing include.
$(PRECOMPILED).gch: | $(DEPS)/cuda-include/cuda.h
	@mkdir -p $(@D)
	@printf '#include <%s>\n' algorithm atomic chrono deque functional list map memory mutex optional \
	    set shared_mutex span string thread vector > $(PRECOMPILED)
	@$(COMPILE) -x c++-header $(PRECOMPILED) -o $@

$(BUILD)/obj/%.o: %.cpp | $(PRECOMPILED).gch
	@mkdir -p $(@D)
	@echo "  CXX  $<"
	@$(COMPILE) $(OBJECT_FLAGS) -include $(PRECOMPILED) -c $< -o $@

# A preloaded library's thread-locals are laid out at start-up, so reaching them needs no call.
$(LIBRARY_OBJECTS): OBJECT_FLAGS += -ftls-model=initial-exec -ffunction-sections -fdata-sections

# The entry points start with no landing pad, so the library mustn't be marked as having them.
$(call objects,interpose/loader/entry.cpp): OBJECT_FLAGS += \
    $(if $(findstring aarch64,$(shell $(CXX) -dumpmachine)),-mbranch-protection=none,-fcf-protection=return)
