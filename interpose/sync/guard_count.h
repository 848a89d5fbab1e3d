// Counts the live `NoCaptureGuard`s, so that a new stream capture can wait for them. Every free
// creates a guard, so the count has to be cheap: each thread has a counter in its own cache line,
// which it can decrement with a plain store.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>

namespace spillway {

class GuardCount {
 public:
  /// Any further threads share the last counter, which is correct but slower.
  static constexpr size_t threads_with_their_own = 255;

  /// The increment is sequentially consistent, as are the loads in `any`. `NoCaptureGuard` relies
  /// on that order.
  static void enter() noexcept {
    if (mine_ == nullptr) [[unlikely]] {
      mine_ = &counts_[std::min(threads_seen_++, threads_with_their_own)];
    }
    ++mine_->value;
  }

  static void leave() noexcept {
    if (mine_ == &counts_.back()) [[unlikely]] {
      --mine_->value;
    } else {
      mine_->value.store(mine_->value.load(std::memory_order_relaxed) - 1,
                         std::memory_order_release);
    }
  }

  static bool any() noexcept {
    const auto used = counts_.begin() + std::min(threads_seen_.load(), counts_.size());
    return std::any_of(counts_.begin(), used, [](const Count& each) { return each.value != 0; });
  }

 private:
  struct alignas(64) Count {
    std::atomic<size_t> value;
  };

  static inline constinit std::array<Count, threads_with_their_own + 1> counts_{};
  static inline std::atomic<size_t> threads_seen_{0};
  static inline constinit thread_local Count* mine_ = nullptr;
};

}  // namespace spillway
