# The benchmark's programs, and `make bench`. Included by the top-level Makefile.

BENCH_BUILD := $(BUILD)/bench
CONTEST := $(BUILD)/gpu/contest
RMM := $(DEPS)/rmm
PEER_FLAGS := -isystem $(RMM)/librmm/include/rapids -isystem $(RMM)/librmm/include \
    -isystem $(RMM)/rapids_logger/include -DNDEBUG -DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
BENCH_PROGRAMS := $(CONTEST) $(BENCH_BUILD)/reporting $(BENCH_BUILD)/scaling $(BENCH_BUILD)/tensor_events $(SIM) \
    $(SIM_CUDA11) $(SIM_INSTANT) $(TEST_BUILD)/controlled/libspillway.so
TEST_PROGRAMS += $(BENCH_PROGRAMS)

.PHONY: bench speeds

# The modelled speeds take in PyTorch and llama.cpp where those have been installed.
TIMED_CLIENTS = stand-ins $(if $(wildcard $(REAL_DEPS)/llama/installed),$(LLAMA_PROGRAMS))

# SPEEDS="--help" lists the options.
speeds:
	@scripts/setup $(DEPS) bench
	@$(MAKE) -s -j$(JOBS) all $(SIM) $(TEST_BUILD)/controlled/libspillway.so $(TIMED_CLIENTS)
	@PYTHONPATH=$(BUILD)/lib/python $(PYTHON) tests/bench/speeds.py $(SPEEDS)

bench:
	@scripts/setup $(DEPS) bench
	@$(MAKE) -s -j$(JOBS) all $(BENCH_PROGRAMS) $(TIMED_CLIENTS)
	@mkdir -p $(BENCH_BUILD)
	@PYTHONPATH=$(BUILD)/lib/python $(PYTHON) tests/bench/bench.py \
	    --chart $(BENCH_BUILD)/chart.png --json $(BENCH_BUILD)/figures.json $(BENCH)

$(call objects,tests/bench/peers.cpp): OBJECT_FLAGS := $(PEER_FLAGS) -O3 -g0

# It lies with the programs that travel to a GPU's machine, and RMM's two libraries lie beside it.
$(CONTEST): $(call objects,$(addprefix tests/bench/,main.cpp peers.cpp runtime.cpp))
	@install -D -t $(@D) $(RMM)/librmm/lib64/librmm.so $(RMM)/rapids_logger/lib64/librapids_logger.so
	@$(LINK) -L$(@D) -lrmm -lrapids_logger -ldl -Wl,-rpath,'$$ORIGIN'

$(BENCH_BUILD)/reporting $(BENCH_BUILD)/scaling: $(BENCH_BUILD)/%: $(BUILD)/obj/tests/bench/%.o
	@$(LINK) -ldl

$(BENCH_BUILD)/libprofiler.so: tests/bench/tensor_events.cpp
	@$(LINK) -DPROFILER -fPIC -shared $<
$(BENCH_BUILD)/tensor_events: $(BUILD)/obj/tests/bench/tensor_events.o $(BENCH_BUILD)/libprofiler.so
	@$(LINK) -L$(@D) -lprofiler -ldl -Wl,-rpath,'$$ORIGIN'
