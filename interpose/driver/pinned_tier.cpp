// Pinned host memory, which the device reads in place.
#include "interpose/spill/spill_tier.h"

namespace spillway {
namespace {

const char* obstacle(CUdevice device, bool /*chosen*/) {
  return device_attribute(device, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING) != 0
             ? nullptr
             : "the device has no unified addressing";
}

/// With unified addressing, the host's pointer is the device's too.
CUresult map(Extent& extent) {
  void* base = nullptr;
  const CUresult result = driver().cuMemHostAlloc(
      &base, extent.size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  extent.base = reinterpret_cast<Address>(base);
  return result;
}

CUresult unmap(const Extent& extent) {
  return retry_once(driver().cuMemFreeHost, reinterpret_cast<void*>(extent.base));
}

}  // namespace

constexpr SpillTier pinned_tier{.name = "pinned",
                                .splits = false,
                                .outlives_context = false,
                                .obstacle = obstacle,
                                .map = map,
                                .unmap = unmap};

}  // namespace spillway
