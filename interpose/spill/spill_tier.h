// The spill tiers. A tier is a kind of memory that the GPU can address while it lies on the host.
// SPILLWAY_SPILL selects the tier that spilled segments come from.
#pragma once

#include <array>

#include "interpose/driver/driver.h"

namespace spillway {

struct SpillTier {
  const char* name;

  /// Returns why the device can't use this tier, or null if it can. `chosen` says that the user has
  /// named this tier in SPILLWAY_SPILL.
  const char* (*obstacle)(CUdevice device, bool chosen);

  /// Allocates `extent.size` bytes in the current context, and sets `extent.base`. The host can
  /// access the memory at the same address.
  CUresult (*map)(Extent& extent);
  void (*unmap)(const Extent& extent);

  bool splits = false;            ///< Part of a range can lie on the device, and can move.
  bool outlives_context = false;  ///< If false, the driver frees the memory with its context.

  /// Allocates the extent wholly on the host, and gives the `cuMemAdvise` advice that the tier
  /// needs. A failure leaves nothing allocated.
  CUresult place(CUdevice device, Extent& extent) const;

  /// Gives that advice for an extent that is already allocated, and sets `extent.tier`. The
  /// extent's last `host_bytes` are meant to lie on the host, and the rest on the device.
  CUresult adopt(CUdevice device, Extent& extent, size_t host_bytes) const;

  /// Starts to move a range to the host or to the device, by a prefetch in `stream`. The tier must
  /// be one that `splits`, and the whole range must lie on the other side. After a failure,
  /// whatever may have moved is sent back.
  CUresult move(CUdevice device, Address base, size_t bytes, bool to_host, CUstream stream) const;
};

/// Queues `cuMemPrefetchAsync` for a range. `where` is a device or CU_DEVICE_CPU.
CUresult prefetch(Address base, size_t bytes, CUdevice where, CUstream stream);

/// Whether the device uses the host's page tables (ATS), as opposed to mirroring them (HMM).
inline bool shares_page_tables(CUdevice device) {
  return device_attribute(device,
                          CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES) != 0;
}

extern const SpillTier sam_tier;      ///< System-allocated: anonymous memory, through HMM or ATS.
extern const SpillTier managed_tier;  ///< Managed memory, which the driver migrates.
extern const SpillTier pinned_tier;   ///< Pinned host memory, which the GPU reads in place.

/// All tiers, in the order of `SpillChoice`. `Extent::tier` is an index into this array.
inline constexpr std::array all_tiers{&sam_tier, &managed_tier, &pinned_tier};
inline const SpillTier& tier_of(const Extent& extent) { return *all_tiers[extent.tier]; }

}  // namespace spillway
