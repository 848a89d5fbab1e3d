// Keeps the end of a context apart from everything that it would invalidate.
//
// Whoever may end a context holds this lock alone, from before the driver's call until the pages
// are forgotten. Whatever could meet a handle or an address that the driver has meanwhile given out
// again shares it.
#pragma once

#include <mutex>
#include <shared_mutex>

namespace spillway {

/// While it ends a context the driver runs libraries' callbacks, and they may call hooks. So the
/// thread that holds the lock alone can take it again, either way.
class ContextLifetimes {
 public:
  void lock() {
    if (depth_++ == 0) mutex_.lock();
  }
  void unlock() {
    if (--depth_ == 0) mutex_.unlock();
  }
  void lock_shared() {
    if (depth_ == 0) mutex_.lock_shared();
  }
  void unlock_shared() {
    if (depth_ == 0) mutex_.unlock_shared();
  }

  /// By this thread.
  static bool is_held_alone() noexcept { return depth_ > 0; }

 private:
  static inline thread_local unsigned depth_ = 0;
  std::shared_mutex mutex_;
};

inline constinit ContextLifetimes context_lifetimes;

}  // namespace spillway
