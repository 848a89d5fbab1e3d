// Tracks the spare memory in a backend's own cache: what the driver's pool of SPILLWAY_POOL=async
// holds beyond the blocks that Spillway has taken from it. Spare memory counts as held and idle,
// and is trimmed by much the same rules as idle segments are released.
#pragma once

#include <utility>

#include "pools/core/sizing.h"

namespace spillway {

class BackendCacheUsage {
 public:
  /// `held` is the pool's size as the driver reports it. `change` is the change in the bytes of
  /// Spillway's blocks, and wraps around for a decrease.
  void update(size_t held, size_t change = 0) noexcept {
    in_blocks_ += change;
    spare_ = saturating_sub(held, in_blocks_);
    stranded_ = in_blocks_ == 0 ? 0 : std::min(stranded_, spare_);
    least_spare_ = std::min(least_spare_, spare_);
  }

  size_t held() const noexcept { return in_blocks_ + spare_; }
  size_t spare() const noexcept { return spare_; }

  /// Returns the spare bytes that a trim has failed to release, because they lie among live blocks.
  size_t stranded() const noexcept { return stranded_; }
  size_t idle() const noexcept { return spare_ - stranded_; }

  /// Whether a trim for `wanted` bytes is likely to release anything. After a trim has fallen
  /// short, another is tried only once more memory is spare, or more is wanted.
  bool is_worth_trimming(size_t wanted) const noexcept {
    return idle() >= sizing::granule && (spare_ >= spare_after_short_trim_ + sizing::granule ||
                                         wanted >= stranded_ + sizing::granule);
  }

  /// Records that a trim has missed its target by `shortfall`. Call `update` first.
  void trimmed(size_t shortfall) noexcept {
    spare_after_short_trim_ = shortfall > 0 ? spare_ : 0;
    if (shortfall > 0) stranded_ = std::min(spare_, shortfall);
  }

  /// Call this at each sweep. Returns how many bytes have stayed spare for about
  /// `sizing::sweeps_until_stale` sweeps, which it measures in two periods of half that length.
  /// Between the ends of periods it returns 0.
  size_t age(std::uint64_t sweeps) noexcept {
    // Blocks have come and gone, so the same spare bytes may now lie where a trim can get them.
    spare_after_short_trim_ = std::min(spare_after_short_trim_, least_spare_);
    if (sweeps - period_start_ < sizing::sweeps_until_stale / 2) return 0;
    period_start_ = sweeps;
    const size_t least = std::exchange(least_spare_, spare_);
    return std::min(least, std::exchange(least_spare_before_, least));
  }

 private:
  size_t in_blocks_ = 0;
  size_t spare_ = 0;
  size_t stranded_ = 0;
  size_t spare_after_short_trim_ = 0;
  std::uint64_t period_start_ = 0;  ///< In sweeps.
  size_t least_spare_ = 0;          ///< The lowest `spare_` in this period.
  size_t least_spare_before_ = 0;   ///< The lowest in the previous period.
};

}  // namespace spillway
