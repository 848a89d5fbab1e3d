// Allocating and freeing memory.
#include "tests/sim/memory.h"
#include "tests/sim/overcommit.h"

using namespace sim;
using Kind = Allocation::Kind;

SIM_CALL(cuMemAlloc_v2, 3020, (CUdeviceptr * pointer, size_t size), {
  const Kind kind = machine().has("all-managed") ? Kind::managed : Kind::device;
  *pointer = allocate_now(pointer, size, kind);
});

SIM_CALL(cuMemAllocPitch_v2, 3020,
         (CUdeviceptr * pointer, size_t* pitch, size_t width, size_t height, unsigned element), {
           require(pitch != nullptr && (element == 4 || element == 8 || element == 16));
           size_t size = 0;
           require(!__builtin_mul_overflow(round_up(width, 512), height, &size),
                   CUDA_ERROR_OUT_OF_MEMORY);
           *pointer = allocate_now(pointer, size, Kind::device);
           *pitch = round_up(width, 512);
         });

SIM_CALL(cuMemAllocManaged, 6000, (CUdeviceptr * pointer, size_t size, unsigned flags), {
  require(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
  *pointer = allocate_now(pointer, size, Kind::managed);
  log_if_managed_memory_exceeds_free(current_context().device);
});

SIM_CALL(cuMemFree_v2, 3020, (CUdeviceptr base), { free_now(base, false); });

SIM_CALL(cuMemGetInfo_v2, 3020, (size_t * free, size_t* total), {
  const CUdevice device = current_context().device;
  if (free != nullptr) *free = free_bytes(device);
  if (total != nullptr) *total = machine().device(device).capacity;
});
