// Fences, made of events. Setting one never waits.
#pragma once

#include <forward_list>

#include "interpose/sync/events.h"

namespace spillway {

/// Marks the end of what is queued in one stream.
CUresult set_stream_fence(EventCaches& caches, CUstream stream, std::unique_ptr<Fence>& fence);

/// Marks the end of what is queued in whole contexts. That needs a driver of CUDA 12.5.
class ContextFence final : public Fence {
 public:
  /// Needs `context_lifetimes`, and a `NoCaptureGuard`.
  CUresult add(std::shared_ptr<EventCache> context) {
    return events_.emplace_front(std::move(context)).record_whole_context();
  }

  bool passed() noexcept override;
  bool wait() noexcept override;

 private:
  std::forward_list<CachedEvent> events_;
};

}  // namespace spillway
