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

  bool splits = false;            ///< Part of a range can lie on the device.
  bool outlives_context = false;  ///< If not, the driver frees it with its context.

  /// Maps the extent on the host, and gives the advice that the tier needs. A failure leaves
  /// nothing mapped.
  CUresult place(CUdevice device, Extent& extent) const;

  /// The second half of `place`, for an extent that is mapped already. Its last `host_bytes`
  /// are meant for the host.
  CUresult adopt(CUdevice device, Extent& extent, size_t host_bytes) const;

  /// For a tier that splits: starts to move a range, all of which lies on the other side, in
  /// `stream`. After a failure it sends back what may have moved.
  CUresult move(CUdevice device, Address base, size_t bytes, bool to_host, CUstream stream) const;
};

/// `where` is a device or CU_DEVICE_CPU.
CUresult prefetch(Address base, size_t bytes, CUdevice where, CUstream stream);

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
