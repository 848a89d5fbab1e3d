// `context_lifetimes` is a process-wide reader-writer lock that keeps contexts from being destroyed
// while Spillway uses them. After a context is destroyed, the driver may give its handle and its
// addresses to someone else.
//
// A thread that may destroy a context holds the lock exclusively, from before the driver call until
// Spillway has forgotten the context's segments. Code that passes a stored handle or address to the
// driver holds the lock shared.
#pragma once

#include <atomic>
#include <mutex>
#include <shared_mutex>

namespace spillway {

/// The thread that holds this lock exclusively can take it again, shared or exclusively. That is
/// needed because the driver runs libraries' callbacks while it destroys a context, and those
/// callbacks may call Spillway's hooks.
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
  static inline thread_local unsigned depth_ = 0;  ///< This thread's nested exclusive holds.
  std::atomic<unsigned> writers_{0};  ///< Exclusive holds, including those still waiting.
  std::shared_mutex mutex_;
};

inline constinit ContextLifetimes context_lifetimes;

}  // namespace spillway
