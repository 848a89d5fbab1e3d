#include "interpose/sync/captures.h"

#include <algorithm>
#include <chrono>

namespace spillway {
namespace {

/// How long a new capture waits for `NoCaptureGuard`s. A capture conflicts only with a
/// synchronization that has yet to enter the driver. After this long, the guard's thread is inside
/// the driver, and may be waiting for work that only the capturing thread can unblock.
constexpr std::chrono::seconds longest_delay{1};

}  // namespace

Captures::Capture Captures::capture_on(CUstream stream) {
  return {stream, context_of(stream),
          stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id()};
}

void Captures::add_and_wait_for_guards(const Capture& capture) {
  {
    const LockGuard locked(mutex_);
    captures_.push_back(capture);
    ++running_;
  }
  const auto deadline = std::chrono::steady_clock::now() + longest_delay;
  while (GuardCount::any() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
}

void Captures::remove(const Capture& capture) {
  const LockGuard locked(mutex_);
  const auto found = std::ranges::find(captures_, capture);
  if (found == captures_.end()) return;
  captures_.erase(found);
  --running_;
}

void Captures::forget(CUcontext ended) {
  const LockGuard locked(mutex_);
  running_ -= std::erase_if(captures_, [&](const Capture& each) { return each.context == ended; });
}

bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return Captures::any() &&
         retry_once(driver().cuStreamIsCapturing, stream, &status) == CUDA_SUCCESS &&
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace spillway
