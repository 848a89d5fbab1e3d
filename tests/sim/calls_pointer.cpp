// What the driver says about a pointer.
#include <cstring>

#include "tests/sim/memory.h"
#include "tests/sim/pool.h"

using namespace sim;
using Kind = Allocation::Kind;

namespace {

template <class T>
void put(void* answer, T value) {
  std::memcpy(answer, &value, sizeof(T));  // NOLINT(bugprone-sizeof-expression)
}

/// Without an allocation every answer is blank.
void describe(CUpointer_attribute attribute, void* answer, CUdeviceptr address) {
  static const Allocation nothing{.device = CU_DEVICE_INVALID};
  const Allocation* found = allocation_around(address);
  const Allocation& memory = found != nullptr ? *found : nothing;
  const auto is = [&](auto... kinds) -> unsigned {
    return found != nullptr && ((memory.kind == kinds) || ...);
  };
  require(answer != nullptr);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return put(answer, memory.context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      if (found == nullptr) return put(answer, 0U);
      return put(answer, is(Kind::pinned) || memory.is_mapped_from_host() ? CU_MEMORYTYPE_HOST
                                                                          : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return put(answer, found != nullptr ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return put(answer, is(Kind::pinned, Kind::managed) ? address : 0);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
      return put(answer, unsigned{memory.synchronous});
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return put(answer, memory.id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return put(answer, is(Kind::managed));
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return put(answer, memory.device);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return put(answer, is(Kind::device));
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return put(answer, memory.base);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return put(answer, memory.size);
    case CU_POINTER_ATTRIBUTE_MAPPED:
      return put(answer, unsigned{found != nullptr});
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return put(answer, memory.pool);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return put(answer, memory.pool != nullptr ? memory.pool->properties.handleTypes
                                                : CU_MEM_HANDLE_TYPE_NONE);
    case CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE:
      return put(answer,
                 memory.pool != nullptr ? unsigned{memory.pool->properties.usage != 0} : 0U);
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      return put(answer, found != nullptr ? CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE
                                          : CU_POINTER_ATTRIBUTE_ACCESS_FLAG_NONE);
    default:
      throw Failure{CUDA_ERROR_INVALID_VALUE};
  }
}

}  // namespace

SIM_CALL(cuMemGetAddressRange_v2, 3020, (CUdeviceptr * base, size_t* size, CUdeviceptr address), {
  current_context();
  const Allocation* allocation = allocation_around(address);
  require(allocation != nullptr, CUDA_ERROR_NOT_FOUND);
  if (base != nullptr) *base = allocation->base;
  if (size != nullptr) *size = allocation->size;
});

SIM_CALL(cuPointerGetAttribute, 4000,
         (void* answer, CUpointer_attribute attribute, CUdeviceptr address), {
           require(allocation_around(address) != nullptr);
           describe(attribute, answer, address);
         });

SIM_CALL(cuPointerGetAttributes, 7000,
         (unsigned count, CUpointer_attribute* attributes, void** answers, CUdeviceptr address), {
           require(count > 0 && attributes != nullptr && answers != nullptr);
           for (unsigned at = 0; at < count; ++at) describe(attributes[at], answers[at], address);
         });

SIM_CALL(cuPointerSetAttribute, 6000,
         (const void* value, CUpointer_attribute attribute, CUdeviceptr address), {
           Allocation* allocation = allocation_around(address);
           require(value != nullptr && allocation != nullptr &&
                   attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
           require(allocation->kind != Kind::mapped && allocation->pool == nullptr,
                   CUDA_ERROR_NOT_SUPPORTED);
           allocation->synchronous = *static_cast<const unsigned*>(value) != 0;
         });
