// Advising, prefetching and discarding managed and pageable memory. migration.h has the rules.
#include "tests/sim/memory.h"
#include "tests/sim/migration.h"
#include "tests/sim/work.h"

using namespace sim;

namespace {

void require_movable(CUdeviceptr base, size_t bytes) {
  const Allocation* allocation = allocation_around(base);
  require(bytes > 0 && (allocation == nullptr || allocation->kind == Allocation::Kind::managed));
  require_addressable(base, bytes);
  if (allocation == nullptr) add_pageable_pages(base, bytes);
}

CUdevice processor_at(CUmemLocation location) {
  return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? location.id : CU_DEVICE_CPU;
}

void give_advice(CUdeviceptr base, size_t bytes, CUmem_advise advice, CUdevice where) {
  if (where != CU_DEVICE_CPU) machine().device(where);
  require_movable(base, bytes);
  advise(base, bytes, advice, where);
}

/// It waits for no other work. In an idle stream, one to the host has ended when the call returns.
void queue_prefetch(CUdeviceptr base, size_t bytes, CUdevice where, CUstream handle) {
  if (where != CU_DEVICE_CPU) machine().device(where);
  require_movable(base, bytes);
  Stream& stream = stream_of(handle);
  size_t& largest = machine().device(stream.context->device).largest_prefetch;
  largest = std::max(largest, bytes);
  const bool runs_now = where == CU_DEVICE_CPU && !stream.capture && predecessors(stream).empty();
  enqueue(stream, [=] {
    prefetch(base, bytes, where);
    return true;
  });
  // With modelled time every prefetch starts at once, as its place on the link depends on that.
  if (runs_now || timing::is_on()) advance(stream.last);
}

}  // namespace

SIM_CALL(cuMemAdvise, 8000, (CUdeviceptr base, size_t bytes, CUmem_advise advice, CUdevice where),
         { give_advice(base, bytes, advice, where); });
SIM_CALL(cuMemAdvise_v2, 12020,
         (CUdeviceptr base, size_t bytes, CUmem_advise advice, CUmemLocation where),
         { give_advice(base, bytes, advice, processor_at(where)); });

SIM_CALL(cuMemPrefetchAsync, 8000,
         (CUdeviceptr base, size_t bytes, CUdevice where, CUstream stream),
         { queue_prefetch(base, bytes, where, stream); });
SIM_CALL(cuMemPrefetchAsync_v2, 12020,
         (CUdeviceptr base, size_t bytes, CUmemLocation where, unsigned /*flags*/, CUstream stream),
         { queue_prefetch(base, bytes, processor_at(where), stream); });

SIM_CALL(cuMemDiscardBatchAsync, 13000,
         (CUdeviceptr * bases, size_t* sizes, size_t count, unsigned long long flags,
          CUstream stream),
         {
           require(bases != nullptr && sizes != nullptr && count > 0 && flags == 0);
           for (size_t at = 0; at < count; ++at) require_movable(bases[at], sizes[at]);
           for (size_t at = 0; at < count; ++at) {
             enqueue(stream_of(stream), [base = bases[at], bytes = sizes[at]] {
               discard(base, bytes);
               return true;
             });
           }
         });
