// Pinned host memory.
#include "tests/sim/memory.h"

using namespace sim;

SIM_CALL(cuMemHostAlloc, 2020, (void** pointer, size_t size, unsigned /*flags*/),
         { *pointer = bytes_at(allocate_now(pointer, size, Allocation::Kind::pinned)); });

SIM_CALL(cuMemAllocHost_v2, 3020, (void** pointer, size_t size),
         { *pointer = bytes_at(allocate_now(pointer, size, Allocation::Kind::pinned)); });

/// From each registered range's start to its end. Registering changes nothing else here.
static std::map<const char*, const char*> registered;

SIM_CALL(cuMemHostRegister_v2, 6050, (void* pointer, size_t size, unsigned /*flags*/), {
  require(pointer != nullptr && size > 0);
  const auto* start = static_cast<const char*>(pointer);
  const auto above = registered.lower_bound(start + size);
  require(above == registered.begin() || std::prev(above)->second <= start,
          CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  registered[start] = start + size;
});

SIM_CALL(cuMemHostUnregister, 4000, (void* pointer), {
  require(registered.erase(static_cast<const char*>(pointer)) > 0,
          CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
});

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
