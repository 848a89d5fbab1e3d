# The simulator, the unit tests and the client programs. Included by the top-level Makefile.

TEST_BUILD := $(BUILD)/tests
SIM := $(TEST_BUILD)/sim/libcuda.so.1
SIM_CUDA11 := $(TEST_BUILD)/sim-cuda11/libcuda.so.1
SIM_INSTANT := $(TEST_BUILD)/sim-instant/libcuda.so.1
SIM_NVML := $(TEST_BUILD)/sim-nvml/libnvidia-ml.so.1
CLIENTS := $(BUILD)/obj/tests/clients

built = $(addprefix $(TEST_BUILD)/,$(1))

DEMO_PROGRAMS := $(SIM) $(TEST_BUILD)/outgrow
HOOK_PROGRAMS := $(DEMO_PROGRAMS) $(SIM_CUDA11) $(call built,routes libroutes.so look_ups \
    plugins/liblook_ups.so libnext_link1.so libnext_link2.so libdlsym_from_next.so \
    libdlsym_from_default.so)
C_LIBRARIES := $(call built,liblazy_stubs.so libpointer_variables.so liblinked_plugin.so libnvtx_tool.so \
    libexporter.so liblinked_nccl.so libtensorflow_version.so libcalls_back.so libtorch_layers.so)
TEST_PROGRAMS := $(HOOK_PROGRAMS) $(C_LIBRARIES) $(call built,outgrow-for-gprof unit differential guest lifecycle replay warm_path \
    placement_model windows server weights weights-unoptimised solver solver-without-id known_causes uses_header liblate_free.so libcaller.so \
    controlled/libspillway.so libasks_nvml.so) $(SIM_NVML)
# What `make test-clients` builds as well.
CLIENT_PROGRAMS := $(TEST_BUILD)/real_runtime stand-ins

LINK = mkdir -p $(@D) && echo "  LINK $@" && \
    $(CXX) $(CXXFLAGS) $(LDFLAGS) -pthread $(filter %.o %.so.1,$^) -o $@

# Like NVIDIA's driver, the simulator answers with its own functions whatever is preloaded.
$(SIM) $(SIM_CUDA11): $(call objects,$(wildcard tests/sim/*.cpp))
	@$(LINK) -shared -Wl,-soname,libcuda.so.1,-Bsymbolic,-z,defs $(SIM_FLAGS)
$(SIM): SIM_FLAGS := -Wl,--version-script=tests/sim/exports.map
$(SIM): tests/sim/exports.map
$(SIM_CUDA11): SIM_FLAGS := -Wl,--version-script=tests/sim/cuda11.map
$(SIM_CUDA11): tests/sim/cuda11.map $(call objects,tests/sim/cuda11/version.cpp)
$(SIM_INSTANT): $(call objects,tests/sim/instant/driver.cpp)
	@$(LINK) -shared -Wl,-soname,libcuda.so.1,-Bsymbolic,-z,defs -ldl
$(SIM_NVML): $(call objects,tests/sim/nvml/library.cpp) $(SIM)
	@$(LINK) -shared -Wl,-soname,libnvidia-ml.so.1,-z,defs
$(TEST_BUILD)/libasks_nvml.so: tests/clients/asks_nvml.c $(SIM_NVML)
	@$(CC) -Wall -Wextra -Werror -fPIC -shared -Wl,-z,now $^ -o $@

UNIT_OBJECTS := $(call objects,$(wildcard tests/unit/*.cpp))
$(UNIT_OBJECTS): OBJECT_FLAGS := -O1 -g1 -DBOOST_TEST_DYN_LINK
$(TEST_BUILD)/unit: $(UNIT_OBJECTS) $(call objects,$(wildcard pools/*.cpp pools/*/*.cpp \
    report/*/*.cpp interpose/settings/*.cpp $(addprefix interpose/spill/host_,budget.cpp claims.cpp memory.cpp)))
	@$(LINK) -lboost_unit_test_framework

# A copy of the library whose clock and limit a test can set.
$(TEST_BUILD)/controlled/libspillway.so: $(LIBRARY_OBJECTS) $(call objects,tests/support/controls.cpp)
	@$(LINK_LIBRARY)

$(TEST_BUILD)/placement_model: $(CLIENTS)/placement_model.o \
    $(call objects,pools/heat/buffer_end_estimator.cpp pools/heat/heat_map.cpp pools/residency/plan_by_use.cpp)
	@$(LINK)

$(TEST_BUILD)/differential: $(call objects,$(wildcard tests/differential/*.cpp)) $(SIM)
	@$(LINK) -ldl

$(call built,outgrow replay routes warm_path guest lifecycle windows): $(TEST_BUILD)/%: $(CLIENTS)/%.o
	@$(LINK) -rdynamic -ldl
# Tests find these programs' sources through their debug information, so no other clone's objects will do.
$(CLIENTS)/%.o: private CCACHE := $(if $(CCACHE),env -u CCACHE_NOHASHDIR $(CCACHE))
# Its frames must have lines, and one copy a build id, whatever the flags and the linker's default.
$(CLIENTS)/solver.o $(CLIENTS)/server.o $(CLIENTS)/known_causes.o: OBJECT_FLAGS := -O2 -g
$(call built,solver server known_causes): $(TEST_BUILD)/%: $(CLIENTS)/%.o
	@$(LINK) -ldl -Wl,--build-id
# RMM's wheel has NVTX's own headers.
$(call built,weights weights-unoptimised): tests/clients/weights.cpp tests/clients/thin_runtime.h
	@$(LINK) $(COMMON_FLAGS) -isystem $(DEPS)/rmm/librmm/include -g $(if $(findstring unopt,$(@F)),-O0,-O2) $< -ldl
$(TEST_BUILD)/solver-without-id: $(CLIENTS)/solver.o
	@$(LINK) -ldl -no-pie -Wl,--build-id=none
$(call built,libroutes.so liblate_free.so libcaller.so): $(TEST_BUILD)/lib%.so: $(CLIENTS)/%.o
	@$(LINK) -shared -ldl
$(TEST_BUILD)/routes $(TEST_BUILD)/libroutes.so: $(SIM)

# A program that is built for gprof has a `__gmon_start__` of its own.
$(TEST_BUILD)/outgrow-for-gprof: $(CLIENTS)/outgrow.o
	@$(LINK) -pg -rdynamic -ldl

$(C_LIBRARIES): $(TEST_BUILD)/lib%.so: tests/clients/%.c
	@mkdir -p $(@D)
	@$(CC) -Wall -Wextra -Werror -fPIC -shared $(filter %.c %.so.1,$^) -ldl -o $@
$(call built,liblinked_plugin.so libexporter.so): $(SIM)

$(call built,libnext_link1.so libnext_link2.so): $(CLIENTS)/next_link.o
	@$(LINK) -shared -ldl

$(TEST_BUILD)/look_ups: $(CLIENTS)/look_ups.o
	@$(LINK) -ldl -Wl,-rpath,'$$ORIGIN/plugins'
$(TEST_BUILD)/plugins/liblook_ups.so: $(CLIENTS)/look_ups.o $(TEST_BUILD)/libnext_link2.so
	@$(LINK) -shared -ldl -L$(TEST_BUILD) -Wl,--no-as-needed,-rpath,'$$ORIGIN/..' -lnext_link2

$(TEST_BUILD)/libdlsym_from_default.so: SEARCH := -DSEARCH_FROM=RTLD_DEFAULT
$(call built,libdlsym_from_next.so libdlsym_from_default.so): tests/clients/other_dlsym.cpp
	@$(LINK) $(COMMON_FLAGS) $(SEARCH) -fPIC -shared $< -ldl

$(TEST_BUILD)/uses_header: tests/clients/uses_header.c $(BUILD)/include/spillway.h
	@mkdir -p $(@D)
	@$(CC) -std=c99 -Wall -Wextra -Wpedantic -Werror -I$(BUILD)/include $< -ldl -o $@

$(TEST_BUILD)/real_runtime: tests/clients/real_runtime.cu
	@mkdir -p $(@D)
	@echo "  NVCC $<"
	@$(DEPS)/cuda/bin/nvcc -L$(DEPS)/cuda/lib $< -ldl -o $@
