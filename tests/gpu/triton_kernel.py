"""Triton compiles a kernel from its source, and looks its names up among the module's."""

import triton
import triton.language as tl


@triton.jit
def double(values):
    places = values + tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(places, 2 * tl.load(places))
