# Further builds of the library for the tests, each a tree of its own under build/variants.
# Included by the top-level Makefile. One whose compiler is missing is left out, and its tests skip.

VARIANTS := thread address
CROSS_CXX := $(shell command -v aarch64-linux-gnu-g++ 2>/dev/null)
OLD_GLIBC_CXX := $(firstword $(wildcard $(DEPS)/glibc-2.28/bin/*-g++))
VARIANTS += $(if $(CROSS_CXX),aarch64) $(if $(OLD_GLIBC_CXX),glibc-2.28)

.PHONY: variants library hook-programs $(VARIANTS:%=variant-%)
variants: $(VARIANTS:%=variant-%)
library: $(LIBRARY)
hook-programs: $(HOOK_PROGRAMS)

WARNINGS := $(filter -W%,$(CXXFLAGS))
variant-thread: VARIANT := CXXFLAGS="-O1 -g1 -fsanitize=thread $(WARNINGS)"
variant-address: VARIANT := \
    CXXFLAGS="-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all $(WARNINGS)"
variant-aarch64: VARIANT := CXX=$(CROSS_CXX) CXXFLAGS="-O1 $(WARNINGS)" hook-programs

# This compiler looks only in its own system root, so it is shown the one library from outside.
JSON_HEADER = $(filter %/nlohmann/json.hpp, \
    $(shell $(CXX) -x c++ -M -include nlohmann/json.hpp /dev/null))
variant-glibc-2.28: VARIANT := CXX=$(OLD_GLIBC_CXX) CXXFLAGS="-O0 -isystem $(DEPS)/json $(WARNINGS)" \
    LDFLAGS="-static-libstdc++ -static-libgcc" hook-programs
variant-glibc-2.28: | $(DEPS)/json/nlohmann
$(DEPS)/json/nlohmann:
	@mkdir -p $(@D) && ln -sfn $(dir $(JSON_HEADER)) $@

$(VARIANTS:%=variant-%): variant-%: | $(DEPS)/cuda-include/cuda.h
	@$(MAKE) --no-print-directory BUILD=$(BUILD)/variants/$* $(VARIANT) library \
	    PRECOMPILED=$(BUILD)/variants/$*/standard.h

# Parsing the standard headers would be most of such a build.
%/standard.h.gch: Makefile tests/variants.mk
	@mkdir -p $(@D)
	@printf '#include <%s>\n' algorithm atomic chrono deque functional list map memory mutex optional \
	    set shared_mutex span string thread vector > $*/standard.h
	@$(CXX) $(COMPILE_FLAGS) $(CXXFLAGS) -x c++-header $*/standard.h -o $@
.PRECIOUS: %/standard.h.gch
