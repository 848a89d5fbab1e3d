// Runs work that needs Python's GIL in a short-lived thread of Spillway's own.
//
// A pending call can't do such work for an idle program, whose main thread runs no Python code. And
// in a thread of its own, the work meets none of the program's signal handlers, tracers or
// thread-local modes.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>

namespace spillway {

/// While the thread runs, a pending call holds the program's main thread. Python runs pending calls
/// before it shuts down, and would otherwise end the thread in the middle of its work, which aborts
/// inside PyTorch. An instance must be static.
class PythonThread {
 public:
  /// The main thread goes on after `longest_hold`, in case the work is waiting for a lock of its.
  explicit constexpr PythonThread(std::chrono::seconds longest_hold)
      : longest_hold_(longest_hold) {}

  /// Starts `work`, which must take the GIL itself, and returns whether it has. It doesn't if the
  /// previous work is still running, or if `running_python::prepare_pending_calls` hasn't
  /// succeeded.
  bool start(std::function<void()> work);

  bool is_running() const noexcept { return is_running_; }
  void wait_for_end(std::chrono::milliseconds longest) const;

  /// The work may call this first, so that the main thread's variables don't change under it. It
  /// returns whether the main thread is now held.
  bool wait_until_main_thread_is_held(std::chrono::milliseconds longest) const;

 private:
  static int hold_main_thread(void* self);

  std::chrono::seconds longest_hold_;
  std::atomic<bool> is_running_{false};
  std::atomic<bool> is_hold_queued_{false};
};

}  // namespace spillway
