// A kind of memory that a device can address and the host can hold.
#pragma once

#include "interpose/driver/driver.h"

namespace spillway {

struct SpillTier {
  const char* name;

  /// Whether the start of a range can prefer the device. If not, all of it is on the host.
  bool splits;

  /// If not, the driver frees it when its context ends.
  bool outlives_context;

  /// Why the device can't use this tier, or null. `chosen` says that the user named it.
  const char* (*obstacle)(CUdevice device, bool chosen);

  /// Sets `extent.base`, for the current context. The host can address the range there too.
  CUresult (*map)(CUdevice device, Extent& extent);
  CUresult (*unmap)(const Extent& extent);
};

extern const SpillTier sam_tier;
extern const SpillTier managed_tier;
extern const SpillTier pinned_tier;

/// Advises the extent's first part to prefer the device, and the rest to prefer the host.
inline CUresult advise_split(CUdevice device, const Extent& extent) {
  const auto advise = [](Address base, size_t bytes, CUmem_advise advice, CUdevice where) {
    return bytes == 0 ? CUDA_SUCCESS : driver().cuMemAdvise(base, bytes, advice, where);
  };
  constexpr CUmem_advise prefer = CU_MEM_ADVISE_SET_PREFERRED_LOCATION;
  const Address rest = extent.base + extent.device_bytes();
  if (const CUresult result = advise(extent.base, extent.device_bytes(), prefer, device)) {
    return result;
  }
  if (const CUresult result = advise(rest, extent.host_bytes, prefer, CU_DEVICE_CPU)) return result;
  // Without this the device faults on the host's part, rather than reading it in place.
  return advise(rest, extent.host_bytes, CU_MEM_ADVISE_SET_ACCESSED_BY, device);
}

}  // namespace spillway
