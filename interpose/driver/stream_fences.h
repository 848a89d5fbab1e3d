// Fences in CUDA streams, made of events.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "interpose/driver/driver.h"

namespace spillway {

class StreamFences {
 public:
  /// Marks the end of what is queued in the stream now. Never waits.
  CUresult set(CUstream stream, std::unique_ptr<Fence>& fence);

  /// The context's work is over, and its events have gone with it.
  void forget(CUcontext ended);

 private:
  std::mutex mutex_;
  std::map<CUcontext, std::shared_ptr<std::atomic<bool>>> has_ended_;
};

}  // namespace spillway
