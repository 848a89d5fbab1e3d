// A kind of memory that a device can address and the host can hold.
#pragma once

#include <array>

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
  CUresult (*map)(Extent& extent);
  CUresult (*unmap)(const Extent& extent);

  /// Maps the extent and, if the tier splits, advises its parts. A failure leaves nothing mapped.
  CUresult place(CUdevice device, Extent& extent) const;
};

/// For a tier that splits: advises the bytes that change sides, and starts to move them in
/// `stream`. A failure leaves the advice as it was.
CUresult move_border(CUdevice device, const Extent& before, size_t host_bytes, CUstream stream);

extern const SpillTier sam_tier;
extern const SpillTier managed_tier;
extern const SpillTier pinned_tier;

/// `Extent::tier` is an index into these.
inline constexpr std::array all_tiers{&sam_tier, &managed_tier, &pinned_tier};
inline const SpillTier& tier_of(const Extent& extent) { return *all_tiers[extent.tier]; }

}  // namespace spillway
