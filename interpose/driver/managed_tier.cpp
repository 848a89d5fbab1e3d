// Managed memory, which the driver migrates.
#include "interpose/spill/spill_tier.h"

namespace spillway {
namespace {

const char* obstacle(CUdevice device, bool /*chosen*/) {
  return device_attribute(device, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) != 0
             ? nullptr
             : "the device has no concurrent managed access";
}

CUresult unmap(const Extent& extent) { return retry_once(driver().cuMemFree_v2, extent.base); }

CUresult map(Extent& extent) {
  CUdeviceptr base = 0;
  const CUresult result = driver().cuMemAllocManaged(&base, extent.size, CU_MEM_ATTACH_GLOBAL);
  extent.base = base;
  return result;
}

}  // namespace

constexpr SpillTier managed_tier{.name = "managed",
                                 .splits = true,
                                 .outlives_context = false,
                                 .obstacle = obstacle,
                                 .map = map,
                                 .unmap = unmap};

}  // namespace spillway
