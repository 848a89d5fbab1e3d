// Which spill tier a device uses. Its attributes narrow the choice, and the first spill settles it.
#pragma once

#include <array>
#include <atomic>
#include <string>
#include <utility>
#include <vector>

#include "interpose/settings/settings.h"
#include "interpose/spill/spill_tier.h"

namespace spillway {

inline constexpr std::array tiers_by_choice{std::pair{SpillChoice::sam, &sam_tier},
                                            std::pair{SpillChoice::managed, &managed_tier},
                                            std::pair{SpillChoice::pinned, &pinned_tier}};

/// In the order in which `auto` tries them. Under HMM the GPU maps system-allocated memory in 4 KiB
/// pages and managed memory in large ones, so `sam` leads only where it shares the CPU's page
/// tables.
std::remove_const_t<decltype(tiers_by_choice)> tiers_in_order(CUdevice device);

class TierChoice {
 public:
  TierChoice(CUdevice device, SpillChoice choice);

  /// The tier in use, or the one to be tried first. Null if nothing can spill.
  const SpillTier* expected() const noexcept { return expected_; }
  const char* expected_name() const noexcept {
    const SpillTier* tier = expected_;
    return tier != nullptr ? tier->name : "none";
  }

  /// The first tier that passes its probe, or null and the reason. Other threads wait for a probe.
  const SpillTier* settle(std::string& why_not);

  /// The tier for memory that stays on the device unless the driver evicts it, or null. That is
  /// managed memory wherever it may be, as its probe can be skipped, and a probe waits for the
  /// device.
  const SpillTier* evictable();

  /// Why tiers have been ruled out so far.
  std::string obstacles() {
    const LockGuard locked(mutex_);
    return obstacles_;
  }

  CUdevice device() const noexcept { return device_; }

 private:
  CUdevice device_;
  std::atomic<const SpillTier*> expected_{nullptr};
  Mutex mutex_;
  std::vector<const SpillTier*> untried_ GUARDED_BY(mutex_);
  std::string obstacles_ GUARDED_BY(mutex_);
};

}  // namespace spillway
