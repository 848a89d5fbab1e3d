// A kind of memory that a device can address and the host can hold.
#pragma once

#include <array>

#include "interpose/driver/driver.h"

namespace spillway {

struct SpillTier {
  const char* name;

  /// Why the device can't use this tier, or null. `chosen` says that the user named it.
  const char* (*obstacle)(CUdevice device, bool chosen);

  /// Sets `extent.base`, for the current context. The host can address the range there too.
  CUresult (*map)(Extent& extent);
  void (*unmap)(const Extent& extent);

  bool splits = false;            ///< Part of a range can prefer the device.
  bool outlives_context = false;  ///< If not, the driver frees it with its context.

  /// Maps the extent and, if the tier splits, advises its parts. A failure leaves nothing mapped.
  CUresult place(CUdevice device, Extent& extent) const;
};

/// For a tier that splits: advises the bytes that change sides, and starts to move them in
/// `stream`. A failure leaves the advice as it was.
CUresult move_host_boundary(CUdevice device, const Extent& before, size_t host_bytes,
                            CUstream stream);

/// The same for any range, all of which lies on the other side.
CUresult move_range(CUdevice device, Address base, size_t bytes, bool to_host, CUstream stream);

inline bool shares_page_tables(CUdevice device) {
  return device_attribute(device,
                          CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES) != 0;
}

extern const SpillTier sam_tier;      ///< System-allocated: anonymous memory, through HMM or ATS.
extern const SpillTier managed_tier;  ///< Managed memory, which the driver migrates.
extern const SpillTier pinned_tier;   ///< Pinned host memory, which the GPU reads in place.

/// In the order of `SpillChoice`. `Extent::tier` is an index into these.
inline constexpr std::array all_tiers{&sam_tier, &managed_tier, &pinned_tier};
inline const SpillTier& tier_of(const Extent& extent) { return *all_tiers[extent.tier]; }

}  // namespace spillway
