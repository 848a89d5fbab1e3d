// System-allocated memory: ordinary anonymous memory, which the GPU addresses through HMM or ATS.
#include <sys/mman.h>

#include "interpose/spill/spill_tier.h"
#include "pools/base/huge_pages.h"
#include "pools/core/sizing.h"

namespace spillway {
namespace {

void* pointer_to(Address address) { return reinterpret_cast<void*>(address); }

const char* obstacle(CUdevice device, bool chosen) {
  if (device_attribute(device, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) == 0) {
    return "the device can't address pageable memory";
  }
  const bool coherent =
      device_attribute(device, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES) !=
      0;
  if (!chosen && coherent &&
      device_attribute(device, CU_DEVICE_ATTRIBUTE_NUMA_CONFIG) !=
          CU_DEVICE_NUMA_CONFIG_NUMA_NODE) {
    return "the GPU is no NUMA node, so none of it would move to the device";
  }
  return nullptr;
}

CUresult unmap(const Extent& extent) {
  return munmap(pointer_to(extent.base), extent.size) == 0 ? CUDA_SUCCESS
                                                           : CUDA_ERROR_OPERATING_SYSTEM;
}

/// Only private anonymous mappings migrate. They are cut to the device's 2 MiB pages.
CUresult map(Extent& extent) {
  static_assert(huge_page == sizing::granule);
  void* mapping = map_huge_pages(extent.size);
  if (mapping == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
  extent.base = reinterpret_cast<Address>(mapping);
  // A fork would otherwise make every page copy-on-write, under the running GPU.
  madvise(mapping, extent.size, MADV_DONTFORK);
  return CUDA_SUCCESS;
}

}  // namespace

constexpr SpillTier sam_tier{.name = "sam",
                             .splits = true,
                             .outlives_context = true,
                             .obstacle = obstacle,
                             .map = map,
                             .unmap = unmap};

}  // namespace spillway
