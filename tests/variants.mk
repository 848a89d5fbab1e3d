# Further builds of the library for the tests, each a tree of its own under build/variants.
# Included by the top-level Makefile. One whose compiler is missing is left out, and its tests skip.

CROSS_CXX := $(shell command -v aarch64-linux-gnu-g++ 2>/dev/null)
PLATFORMS := $(if $(CROSS_CXX),aarch64) $(if $(OLD_GLIBC_CXX),glibc-2.28)
VARIANTS := thread address $(PLATFORMS)

.PHONY: platforms hook-programs $(VARIANTS:%=variant-%)
platforms: $(PLATFORMS:%=variant-%)
hook-programs: $(HOOK_PROGRAMS)

WARNINGS := $(filter -W%,$(CXXFLAGS))
variant-thread: VARIANT := CXXFLAGS="-O1 -g1 -fsanitize=thread $(WARNINGS)"
variant-address: VARIANT := \
    CXXFLAGS="-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all $(WARNINGS)"
variant-aarch64: VARIANT := CXX=$(CROSS_CXX) CXXFLAGS="-O1 $(WARNINGS)" hook-programs
variant-glibc-2.28: VARIANT := CXX=$(OLD_GLIBC_CXX) CXXFLAGS="-O0 $(WARNINGS)" \
    LDFLAGS="-static-libstdc++ -static-libgcc" hook-programs

$(VARIANTS:%=variant-%): variant-%: | $(DEPS)/cuda-include/cuda.h
	@$(MAKE) --no-print-directory BUILD=$(BUILD)/variants/$* $(VARIANT) library
