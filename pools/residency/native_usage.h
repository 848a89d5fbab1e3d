// Adds up the native memory on one device: what the driver has allocated for the program itself,
// outside Spillway's pools. It counts against the device limit.
#pragma once

#include "pools/stats/usage.h"

namespace spillway {

class NativeUsage {
 public:
  void add(const NativeBlock& block) noexcept { part_of(block) += block.device_bytes(); }
  void remove(const NativeBlock& block) noexcept { part_of(block) -= block.device_bytes(); }

  size_t live() const noexcept { return in_pools_ + elsewhere_; }

  /// Returns what the program's stream-ordered pools hold beyond their live blocks.
  size_t spare() const noexcept { return saturating_sub(pools_held, in_pools_); }
  size_t held() const noexcept { return live() + spare(); }

  size_t pools_held = 0;  ///< The size of those pools when the driver was last asked.

 private:
  size_t& part_of(const NativeBlock& block) noexcept {
    return block.call == Call::async ? in_pools_ : elsewhere_;
  }

  size_t in_pools_ = 0;
  size_t elsewhere_ = 0;
};

}  // namespace spillway
