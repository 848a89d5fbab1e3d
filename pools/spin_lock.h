// The pool lock. It is held for tens of nanoseconds and never across a wait, so a waiter spins
// briefly. After that it sleeps, in case the holder has been preempted.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace spillway {

class SpinLock {
 public:
  void lock() noexcept {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      contend();
    }
  }

  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  static void pause() noexcept {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  [[gnu::noinline]] void contend() noexcept {
    constexpr unsigned longest_spin = 1024;
    unsigned spins = 8;
    do {
      if (spins <= longest_spin) {
        for (unsigned i = 0; i < spins; ++i) pause();
        spins *= 2;
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(20));
      }
    } while (held_.load(std::memory_order_relaxed) ||
             held_.exchange(true, std::memory_order_acquire));
  }

  std::atomic<bool> held_{false};
};

}  // namespace spillway
