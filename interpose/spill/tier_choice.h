// Chooses a device's spill tier, which is the kind of memory that its spills use: managed,
// system-allocated (`sam`) or pinned. The device's attributes rule some tiers out at the start. The
// first spill then probes the rest, by running copies and memsets on a little of their memory.
#pragma once

#include <atomic>

#include "interpose/settings/settings.h"
#include "interpose/spill/spill_tier.h"

namespace spillway {

/// Returns the tiers in the order in which SPILLWAY_SPILL=auto tries them. `sam` comes first only
/// if the GPU shares the CPU's page tables (ATS). Under HMM, `sam` memory is mapped in 4 KiB pages,
/// while managed memory gets large pages.
std::array<SpillChoice, 3> tiers_in_order(CUdevice device);

/// Returns why the device can't spill to any tier, or null if it may be able to.
const char* obstacle_to_spilling(CUdevice device, SpillChoice choice);

/// `choice` must name a tier, and so be neither `automatic` nor `off`.
inline const SpillTier& tier_named(SpillChoice choice) {
  return *all_tiers[static_cast<size_t>(choice) - 1];
}

class TierChoice {
 public:
  /// `has_limit` says that the process has a device limit, in which case probes take no device
  /// memory.
  TierChoice(CUdevice device, SpillChoice choice, bool has_limit = false);

  /// Returns the chosen tier, or before the choice, the tier that will be probed first. Returns
  /// null if nothing can spill.
  const SpillTier* expected() const noexcept { return expected_; }
  const char* expected_name() const noexcept {
    const SpillTier* tier = expected_;
    return tier != nullptr ? tier->name : "none";
  }

  /// Returns the first tier that passes its probe, and keeps that choice. If none passes, returns
  /// null and sets `why_not`. Other threads that call this wait while a probe runs.
  ///
  /// Without `may_wait`, a tier whose memory the driver allocates (managed or pinned) is returned
  /// unprobed, because freeing the probe's memory would wait for the device.
  const SpillTier* choose(std::string& why_not, bool may_wait = true);

  /// Returns the tier for evictable memory, which stays on the device unless the driver needs the
  /// room, or null if no tier can lie on the device. Managed memory is preferred whichever tier is
  /// used for spills, because under ATS the driver doesn't evict `sam` memory. For this use managed
  /// memory needs no probe, which would wait for the device.
  const SpillTier* evictable(bool may_wait);

  /// Returns the reasons for which tiers have been ruled out so far, as text for a message.
  std::string obstacles() {
    const LockGuard locked(mutex_);
    return obstacles_;
  }

  CUdevice device() const noexcept { return device_; }

 private:
  CUdevice device_;
  bool has_limit_;
  std::atomic<const SpillTier*> expected_{nullptr};
  std::atomic<bool> may_use_managed_{false};
  Mutex mutex_;

  /// The tiers that may still be chosen, in order. Emptied once a tier has passed its probe.
  std::vector<const SpillTier*> untried_ GUARDED_BY(mutex_);
  std::string obstacles_ GUARDED_BY(mutex_);
};

}  // namespace spillway
