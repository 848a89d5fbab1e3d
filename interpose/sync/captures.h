// The stream captures that run in this process. A wait for a whole context invalidates them.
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

  /// `begin` is the driver's call that starts a capture on `stream`.
  template <class Begin>
  CUresult begin(CUstream stream, Begin begin) {
    const Capture capture = capture_on(stream);
    add_and_wait_for_guards(capture);
    const CUresult result = begin();
    if (result != CUDA_SUCCESS) remove(capture);
    return result;
  }

  /// `end` is a call that may end the capture on `stream`, and says whether it has.
  template <class End>
  void end(CUstream stream, End end) {
    const auto capture = any() ? std::optional(capture_on(stream)) : std::nullopt;
    if (end() && capture) remove(*capture);
  }

  void forget(CUcontext ended);

 private:
  /// One handle names each thread's own default stream, in each context.
  struct Capture {
    CUstream stream = nullptr;
    CUcontext context = nullptr;
    std::thread::id thread;

    bool operator==(const Capture&) const = default;
  };

  static Capture capture_on(CUstream stream);
  void add_and_wait_for_guards(const Capture& capture);
  void remove(const Capture& capture);

  static inline std::atomic<size_t> running_{0};  ///< Those that are about to begin too.

  Mutex mutex_;
  std::vector<Capture> captures_ GUARDED_BY(mutex_);
};

/// If it is true, no capture runs, and none begins until it is destroyed.
class NoCaptureGuard {
 public:
  NoCaptureGuard() noexcept {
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

/// Whether work that is sent to the stream goes into a graph.
bool is_capturing(CUstream stream);

/// While it lives, this thread's allocations, frees and queries disturb no capture.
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
