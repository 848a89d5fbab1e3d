# The stand-ins that PyTorch's wheel runs on. Included by the top-level Makefile.

PYTORCH_LIBRARIES = $(wildcard $(DEPS)/pytorch/lib/python*/site-packages/torch/lib)
STAND_INS := $(TEST_BUILD)/pytorch/libcudart.so.13
TEST_PROGRAMS += stand-ins

.PHONY: pytorch stand-ins

# A goal of its own, so that the make which runs after set-up decides whether PyTorch is there.
stand-ins: $(if $(PYTORCH_LIBRARIES),$(STAND_INS))

pytorch:
	@scripts/setup $(DEPS) pytorch
	@$(MAKE) -s -j$(JOBS) all $(SIM) $(STAND_INS)

$(STAND_INS): tests/pytorch/link_stand_ins.py tests/pytorch/libraries.c \
    $(DEPS)/pytorch/installed $(call objects,$(wildcard tests/pytorch/*.cpp))
	@echo "  LINK $(@D)"
	@CC='$(CC)' python3 $< $(@D) $(PYTORCH_LIBRARIES) $(filter %.o,$^)
