# The programs of `make gpu-check`. Included by the top-level Makefile.

GPU_BUILD := $(BUILD)/gpu
GPU_CUDA := $(DEPS)/cuda-with-libraries
GPU_PROGRAMS := $(patsubst tests/gpu/%.cu,$(GPU_BUILD)/%,$(wildcard tests/gpu/*.cu))
GPU_RESULTS ?= $(BUILD)/gpu-check
GPU_TRACES ?= $(wildcard $(addprefix ../shared/traces/,gpu_decomfl.* meta_gpt2_* meta_resnet50_*))
BUILT_HERE = $(shell uname -n) $(CURDIR)

.PHONY: gpu-programs gpu-bundle gpu-check

gpu-programs:
	@scripts/setup $(DEPS) gpu
	@$(MAKE) -s -j$(JOBS) all $(GPU_PROGRAMS) $(GPU_BUILD)/python $(CONTEST)
	@echo '$(BUILT_HERE)' > $(GPU_BUILD)/built-by

gpu-bundle: gpu-programs
	@tests/gpu/pack $(BUILD)/gpu-bundle.tar.gz $(GPU_TRACES)

# Programs that were built elsewhere are run as they are.
gpu-check:
	@python3 tests/gpu/check.py --find-gpu
	@if [ ! -e $(GPU_BUILD)/built-by ] || grep -qxF '$(BUILT_HERE)' $(GPU_BUILD)/built-by; then \
	    $(MAKE) -s gpu-programs; fi
	@python3 tests/gpu/check.py --results '$(GPU_RESULTS)' $(GPU_CHECK)

# They hold PTX alone, which the driver compiles for whichever GPU it has.
$(GPU_BUILD)/%: tests/gpu/%.cu $(wildcard tests/gpu/*.h)
	@mkdir -p $(@D)
	@echo "  NVCC $<"
	@$(GPU_CUDA)/bin/nvcc -std=c++17 -O1 -g -I. -gencode arch=compute_75,code=compute_75 $< \
	    $(foreach folder,$(abspath $(GPU_CUDA)/lib $(GPU_CUDA)/lib64),-L$(folder) \
	    -Xlinker -rpath=$(folder)) $(GPU_LIBRARY) -o $@
$(GPU_BUILD)/cublas $(GPU_BUILD)/gemm: GPU_LIBRARY := -l:libcublas.so.13
$(GPU_BUILD)/cufft: GPU_LIBRARY := -l:libcufft.so.12

# pytest travels with them.
$(GPU_BUILD)/python: scripts/requirements/pip/gpu-bundle.txt scripts/requirements/pip/pytest.txt
	@rm -rf $@
	@$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-compile --target $@ -r $<
