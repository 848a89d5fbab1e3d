# The simulator, the unit tests and the client programs. Included by the top-level Makefile.

TEST_BUILD := $(BUILD)/tests
SIM := $(TEST_BUILD)/sim/libcuda.so.1
SIM_CUDA11 := $(TEST_BUILD)/sim-cuda11/libcuda.so.1
CLIENTS := $(BUILD)/obj/tests/clients

DEMO_PROGRAMS := $(SIM) $(TEST_BUILD)/outgrow
TEST_PROGRAMS := $(DEMO_PROGRAMS) $(SIM_CUDA11) $(addprefix $(TEST_BUILD)/, unit replay routes \
    warm_path uses_header real_runtime libroutes.so liblate_free.so libnext_link1.so libnext_link2.so)

LINK = mkdir -p $(@D) && echo "  LINK $@" && \
    $(CXX) $(CXXFLAGS) $(LDFLAGS) -pthread $(filter %.o %.so.1,$^) -o $@

# Like NVIDIA's driver, the simulator answers with its own functions whatever is preloaded.
$(SIM) $(SIM_CUDA11): $(call objects,$(wildcard tests/sim/*.cpp))
	@$(LINK) -shared -Wl,-soname,libcuda.so.1,-Bsymbolic,-z,defs $(SIM_FLAGS)
$(SIM_CUDA11): SIM_FLAGS := -Wl,--version-script=tests/sim/cuda11.map
$(SIM_CUDA11): tests/sim/cuda11.map

UNIT_OBJECTS := $(call objects,$(wildcard tests/unit/*.cpp))
$(UNIT_OBJECTS): OBJECT_FLAGS := -O1 -g1 -DBOOST_TEST_DYN_LINK
$(TEST_BUILD)/unit: $(UNIT_OBJECTS) $(call objects,$(wildcard pools/*.cpp report/*.cpp \
    interpose/setting*.cpp interpose/host_*.cpp))
	@$(LINK) -lboost_unit_test_framework

$(addprefix $(TEST_BUILD)/,outgrow replay routes warm_path): $(TEST_BUILD)/%: $(CLIENTS)/%.o
	@$(LINK) -rdynamic -ldl
$(TEST_BUILD)/libroutes.so $(TEST_BUILD)/liblate_free.so: $(TEST_BUILD)/lib%.so: $(CLIENTS)/%.o
	@$(LINK) -shared -ldl
$(TEST_BUILD)/routes $(TEST_BUILD)/libroutes.so: $(SIM)

$(TEST_BUILD)/libnext_link1.so $(TEST_BUILD)/libnext_link2.so: $(CLIENTS)/next_link.o
	@$(LINK) -shared -ldl

$(TEST_BUILD)/uses_header: tests/clients/uses_header.c $(BUILD)/include/spillway.h
	@mkdir -p $(@D)
	@$(CC) -std=c99 -Wall -Wextra -Wpedantic -Werror -I$(BUILD)/include $< -ldl -o $@

$(TEST_BUILD)/real_runtime: tests/clients/real_runtime.cu
	@mkdir -p $(@D)
	@echo "  NVCC $<"
	@$(DEPS)/cuda/bin/nvcc -L$(DEPS)/cuda/lib $< -ldl -o $@
