// A lock for critical sections that last tens of nanoseconds and never block. A waiting thread
// spins briefly, and then sleeps between attempts in case the holder has been preempted.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

#include "pools/base/thread_safety.h"

namespace spillway {

/// Thrown when a thread tries to take a `SpinLock` that it already holds, which would deadlock.
/// This happens when a signal handler interrupts the holder and calls back into Spillway. For
/// example, the handler calls `exit`, and the program's destructors free device memory.
struct Reentered : std::exception {};

class CAPABILITY SpinLock {
 public:
  /// Throws `Reentered` if the calling thread already holds the lock.
  void lock() {
    if (!try_lock()) [[unlikely]] {
      contend();
    }
  }

  void unlock() noexcept { holder_.store(nullptr, std::memory_order_release); }

  /// Sleeps long enough for a sleeping waiter, if there is one, to wake and take the lock. Call
  /// this without the lock, between the iterations of a loop that takes the lock again at once. The
  /// lock isn't fair, so such a loop would otherwise starve the waiters.
  void yield_to_waiters() const {
    if (sleepers_.load(std::memory_order_relaxed) > 0) std::this_thread::sleep_for(2 * nap);
  }

  bool held_by_this_thread() const noexcept {
    return holder_.load(std::memory_order_relaxed) == &this_thread_;
  }

 private:
  static constexpr std::chrono::microseconds nap{20};

  bool try_lock() noexcept {
    const char* nobody = nullptr;
    return holder_.compare_exchange_strong(nobody, &this_thread_, std::memory_order_acquire,
                                           std::memory_order_relaxed);
  }

  static void pause() noexcept {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  [[gnu::noinline]] void contend() {
    if (held_by_this_thread()) throw Reentered();
    constexpr unsigned longest_spin = 1024;
    unsigned spins = 8;
    do {
      if (spins <= longest_spin) {
        for (unsigned i = 0; i < spins; ++i) pause();
        spins *= 2;
      } else {
        ++sleepers_;
        std::this_thread::sleep_for(nap);
        --sleepers_;
      }
    } while (holder_.load(std::memory_order_relaxed) != nullptr || !try_lock());
  }

  /// Only the address of this variable is used. It identifies the thread in `holder_`.
  static inline thread_local char this_thread_ = 0;
  std::atomic<const char*> holder_{nullptr};
  std::atomic<unsigned> sleepers_{0};
};

}  // namespace spillway
