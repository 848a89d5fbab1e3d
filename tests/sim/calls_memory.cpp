// Allocating, freeing, advising and asking about memory.
#include "tests/sim/memory.h"
#include "tests/sim/migration.h"
#include "tests/sim/work.h"

using namespace sim;
using Kind = Allocation::Kind;

namespace {

CUdeviceptr allocate_now(const void* result, size_t size, Kind kind) {
  require(result != nullptr);
  require_no_strict_capture();
  return allocate(size, kind).base;
}

/// Interior pointers and double frees are refused.
Allocation& freeable(CUdeviceptr base, bool pinned) {
  Allocation* allocation = allocation_around(base);
  require(allocation != nullptr && allocation->base == base && allocation->kind != Kind::imported);
  require((allocation->kind == Kind::pinned) == pinned);
  return *allocation;
}

void free_now(CUdeviceptr base, bool pinned) {
  if (base == 0) return;
  require_no_strict_capture();
  finish(work_that_reaches(*freeable(base, pinned).context));
  deallocate(base);
}

void free_later(CUdeviceptr base, CUstream stream) {
  freeable(base, false);
  enqueue(stream_of(stream), [base] {
    deallocate(base);
    return true;
  });
}

}  // namespace

SIM_CALL(cuMemAlloc_v2, 3020, (CUdeviceptr * pointer, size_t size),
         { *pointer = allocate_now(pointer, size, Kind::device); });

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
});

SIM_CALL(cuMemHostAlloc, 2020, (void** pointer, size_t size, unsigned /*flags*/),
         { *pointer = bytes_at(allocate_now(pointer, size, Kind::pinned)); });

SIM_CALL(cuMemFree_v2, 3020, (CUdeviceptr base), { free_now(base, false); });
SIM_CALL(cuMemFreeHost, 2000, (void* base),
         { free_now(reinterpret_cast<CUdeviceptr>(base), true); });
SIM_CALL(cuMemFreeAsync, 11020, (CUdeviceptr base, CUstream stream), { free_later(base, stream); });
SIM_CALL(cuMemFreeAsync_ptsz, 11020, (CUdeviceptr base, CUstream stream),
         { free_later(base, stream != nullptr ? stream : CU_STREAM_PER_THREAD); });

SIM_CALL(cuMemGetInfo_v2, 3020, (size_t * free, size_t* total), {
  const CUdevice device = current_context().device;
  if (free != nullptr) *free = free_bytes(device);
  if (total != nullptr) *total = machine().device(device).capacity;
});

SIM_CALL(cuMemGetAddressRange_v2, 3020, (CUdeviceptr * base, size_t* size, CUdeviceptr address), {
  current_context();
  const Allocation* allocation = allocation_around(address);
  require(allocation != nullptr, CUDA_ERROR_NOT_FOUND);
  if (base != nullptr) *base = allocation->base;
  if (size != nullptr) *size = allocation->size;
});

SIM_CALL(cuMemAdvise, 8000, (CUdeviceptr base, size_t bytes, CUmem_advise advice, CUdevice where), {
  const Allocation* allocation = allocation_around(base);
  require(bytes > 0 && (allocation == nullptr || allocation->kind == Kind::managed));
  require_addressable(base, bytes);
  if (where != CU_DEVICE_CPU) machine().device(where);
  if (advice != CU_MEM_ADVISE_SET_PREFERRED_LOCATION) return;
  if (where == CU_DEVICE_CPU) {
    forget_advice(base, bytes);
  } else {
    prefer_device(base, bytes, where);
  }
});
