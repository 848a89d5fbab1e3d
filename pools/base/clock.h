// The time by which the device threads work. A test can put a clock of its own in its place, and so
// let seconds pass without sleeping.
#pragma once

#include <chrono>
#include <condition_variable>
#include <ctime>
#include <mutex>

namespace spillway {

using Instant = std::chrono::steady_clock::time_point;

/// The real time, for what other threads or processes wait on. Tests can't set it.
inline Instant real_now() noexcept { return std::chrono::steady_clock::now(); }

/// Lets other threads wake one thread from its sleep.
class Alarm {
 public:
  /// Ends the current sleep, or the next one if the thread is awake.
  void ring() {
    const std::lock_guard locked(mutex_);
    has_rung_ = true;
    changed_.notify_one();
  }

  /// Sleeps until the alarm rings, or until the real time reaches `end`.
  void sleep_until(Instant end) {
    std::unique_lock locked(mutex_);
    changed_.wait_until(locked, end, [this] { return has_rung_; });
    has_rung_ = false;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool has_rung_ = false;
};

class Clock {
 public:
  virtual ~Clock() = default;

  virtual Instant now() { return real_now(); }

  /// The time as of the kernel's last tick. Reading it is cheap enough for every launch.
  virtual Instant coarse_now() {
    timespec time{};
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return Instant(std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec));
  }

  /// Sleeps until this clock reaches `end`, or until the alarm rings.
  virtual void sleep_until(Instant end, Alarm& alarm) { alarm.sleep_until(end); }
};

}  // namespace spillway
