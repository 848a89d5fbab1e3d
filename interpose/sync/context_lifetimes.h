// A lock that keeps the destruction of a context apart from everything that it would invalidate.
//
// A thread that may destroy a context holds it exclusively, from before the driver's call until the
// context's segments are forgotten. Code that uses a handle or an address, which the driver could
// meanwhile give to someone else, holds it shared.
#pragma once

#include <atomic>
#include <mutex>
#include <shared_mutex>

namespace spillway {

/// While it ends a context the driver runs libraries' callbacks, and they may call hooks. So the
/// thread that holds it exclusively can take it again, either way.
class ContextLifetimes {
 public:
  void lock() {
    ++writers_;
    if (depth_++ == 0) mutex_.lock();
  }
  void unlock() {
    if (--depth_ == 0) mutex_.unlock();
    --writers_;
  }
  void lock_shared() {
    if (depth_ == 0) mutex_.lock_shared();
  }
  void unlock_shared() {
    if (depth_ == 0) mutex_.unlock_shared();
  }

  static bool is_this_thread_destroying() noexcept { return depth_ > 0; }
  bool is_any_thread_destroying() const noexcept { return writers_ > 0; }

 private:
  static inline thread_local unsigned depth_ = 0;
  std::atomic<unsigned> writers_{0};
  std::shared_mutex mutex_;
};

inline constinit ContextLifetimes context_lifetimes;

}  // namespace spillway
