// System-allocated memory: ordinary anonymous memory, which the GPU addresses through HMM or ATS.
#include <sys/mman.h>

#include "interpose/driver/spill_tier.h"
#include "pools/sizing.h"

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
  const size_t padded = extent.size + sizing::granule;
  void* mapping = mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  const auto start = reinterpret_cast<Address>(mapping);
  extent.base = round_up(start, sizing::granule);
  const size_t before = extent.base - start;
  if (before > 0) munmap(mapping, before);
  munmap(pointer_to(extent.base + extent.size), sizing::granule - before);

  madvise(pointer_to(extent.base), extent.size, MADV_HUGEPAGE);
  // A fork would otherwise make every page copy-on-write, under the running GPU.
  madvise(pointer_to(extent.base), extent.size, MADV_DONTFORK);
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
