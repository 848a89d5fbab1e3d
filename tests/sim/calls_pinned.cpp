// Pinned host memory.
#include "tests/sim/memory.h"

using namespace sim;

SIM_CALL(cuMemHostAlloc, 2020, (void** pointer, size_t size, unsigned /*flags*/),
         { *pointer = bytes_at(allocate_now(pointer, size, Allocation::Kind::pinned)); });

extern "C" [[gnu::used]] CUresult free_pinned(void* base) {
  return run_call("cuMemFreeHost", [&] { free_now(reinterpret_cast<CUdeviceptr>(base), true); });
}

// UCX patches this call too, and fails altogether unless it can move the first instructions.
#if defined(__x86_64__)
asm(".pushsection .text; .globl cuMemFreeHost; .type cuMemFreeHost, @function\n"
    "cuMemFreeHost: .rept 3; movl $0, %eax; .endr; jmp free_pinned; .popsection");
#else
SIM_EXPORT CUresult cuMemFreeHost(void* base) { return free_pinned(base); }
#endif
static const bool offered_free =
    offer("cuMemFreeHost", 2000, reinterpret_cast<void*>(&cuMemFreeHost));
