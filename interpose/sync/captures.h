// Tracks the stream captures (`cuStreamBeginCapture`) that are running in this process.
// Synchronizing a context invalidates a capture, so Spillway has to know of every capture before it
// waits for the device.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "interpose/driver/driver.h"
#include "interpose/sync/guard_count.h"

namespace spillway {

class Captures {
 public:
  static bool any() noexcept { return running_ != 0; }

  /// Records a capture on `stream`, waits up to a second for other threads' `NoCaptureGuard`s, and
  /// then runs `begin`, the driver call that starts the capture. Returns the driver's result.
  template <class Begin>
  CUresult begin(CUstream stream, Begin begin) {
    const Capture capture = capture_on(stream);
    add_and_wait_for_guards(capture);
    const CUresult result = begin();
    if (result != CUDA_SUCCESS) remove(capture);
    return result;
  }

  /// Runs `end`, a driver call that may end a capture on `stream`. `end` returns whether the stream
  /// has stopped capturing, and the record of the capture is then removed.
  template <class End>
  void end(CUstream stream, End end) {
    const auto capture = any() ? std::optional(capture_on(stream)) : std::nullopt;
    if (end() && capture) remove(*capture);
  }

  /// Removes the captures of a context that has been destroyed.
  void forget(CUcontext ended);

 private:
  /// The stream handle alone doesn't identify a capture, because CU_STREAM_PER_THREAD names a
  /// different stream in each thread and context. `thread` is set only for that handle.
  struct Capture {
    CUstream stream = nullptr;
    CUcontext context = nullptr;
    std::thread::id thread;

    bool operator==(const Capture&) const = default;
  };

  static Capture capture_on(CUstream stream);
  void add_and_wait_for_guards(const Capture& capture);
  void remove(const Capture& capture);

  /// The size of `captures_`, readable without the mutex. It includes captures that are about to
  /// begin.
  static inline std::atomic<size_t> running_{0};

  Mutex mutex_;
  std::vector<Capture> captures_ GUARDED_BY(mutex_);
};

/// Hold this guard around a driver call that would invalidate a capture. If the guard converts to
/// true, no capture is running, and a new capture waits for the guard's destruction, for up to a
/// second. If it converts to false, a capture is running and the call must not be made.
class NoCaptureGuard {
 public:
  NoCaptureGuard() noexcept {
    // Count the guard before checking for captures. `Captures::begin` does the two in the opposite
    // order, so at least one of two racing threads sees the other.
    GuardCount::enter();
    holds_ = !Captures::any();
    if (!holds_) GuardCount::leave();
  }
  NoCaptureGuard(NoCaptureGuard&&) = delete;
  ~NoCaptureGuard() {
    if (holds_) GuardCount::leave();
  }
  explicit operator bool() const noexcept { return holds_; }

 private:
  bool holds_;
};

/// Whether `stream` is being captured, so that work sent to it goes into a graph.
bool is_capturing(CUstream stream);

/// Puts the calling thread in CU_STREAM_CAPTURE_MODE_RELAXED for this object's lifetime. In the
/// other modes, Spillway's own allocations, frees and queries could fail and invalidate a capture.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() noexcept : relaxed_(exchange() == CUDA_SUCCESS) {}
  RelaxedCaptureMode(RelaxedCaptureMode&&) = delete;
  ~RelaxedCaptureMode() {
    if (relaxed_) exchange();
  }

 private:
  CUresult exchange() noexcept {
    return retry_once(driver().cuThreadExchangeStreamCaptureMode, &mode_);
  }

  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool relaxed_;
};

}  // namespace spillway
