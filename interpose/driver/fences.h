// Fences, made of events. Setting one never waits.
#pragma once

#include <forward_list>

#include "interpose/driver/events.h"

namespace spillway {

/// Marks the end of what is queued in one stream.
CUresult set_stream_fence(EventStocks& stocks, CUstream stream, std::unique_ptr<Fence>& fence);

/// Marks the end of what is queued in whole contexts. That needs a driver of CUDA 12.5.
class ContextFence final : public Fence {
 public:
  /// Needs `context_lifetimes`, and the absence of captures.
  CUresult add(std::shared_ptr<EventStock> context) {
    return events_.emplace_front(std::move(context)).record_whole_context();
  }

  bool passed() noexcept override;
  bool wait() noexcept override;

 private:
  std::forward_list<LentEvent> events_;
};

}  // namespace spillway
