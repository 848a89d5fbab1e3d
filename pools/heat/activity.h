// Tells whether a job is busy or idle. A job is busy if it has launched a kernel, copied memory or
// allocated within the last second, on any of its devices.
#pragma once

#include <atomic>
#include <cstdint>

#include "pools/base/clock.h"

namespace spillway {

/// One device's view of that. It isn't thread-safe, but `note_work` is.
class Activity {
 public:
  static constexpr std::chrono::seconds time_until_idle{1};

  /// The hooks call this for every launch, so it reads no clock and seldom writes.
  static void note_work() noexcept {
    if (!has_new_work_.load(std::memory_order_relaxed)) [[unlikely]] {
      has_new_work_.store(true, std::memory_order_relaxed);
    }
  }

  /// Returns when work was last noticed. Work is dated by the first call after it, so call this
  /// several times a second. `allocations` is the device's count of allocations so far.
  Instant last_work(Instant now, std::uint64_t allocations) noexcept {
    if (has_new_work_.exchange(false)) ++bursts_;
    if (const std::uint64_t count = bursts_ + allocations; count != count_seen_) {
      count_seen_ = count;
      last_work_ = now;
    }
    return last_work_;
  }

 private:
  static inline std::atomic<bool> has_new_work_{false};
  static inline std::atomic<std::uint64_t> bursts_{0};  ///< How often that flag was found set.

  std::uint64_t count_seen_ = 0;
  Instant last_work_;
};

}  // namespace spillway
