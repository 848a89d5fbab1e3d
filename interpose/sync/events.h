// Implements `Fence` with CUDA events. A fence marks a point in queued GPU work, so that a freed
// block is reused only after the work that may use it. Recording a fence never waits for the GPU,
// and events are cached for reuse.
#pragma once

#include <map>

#include "interpose/driver/driver.h"
#include "pools/base/no_cancellation.h"
#include "pools/base/spin_lock.h"

namespace spillway {

/// The unused events of one context. A later context that gets the same handle has a new cache.
struct EventCache {
  explicit EventCache(CUcontext context) : context(context) {}

  CUcontext context;
  std::atomic<bool> has_ended{false};
  SpinLock lock;
  std::vector<CUevent> spares GUARDED_BY(lock);
};

class EventCaches {
 public:
  /// Returns the context's cache, creating it on first use. The caller must hold
  /// `context_lifetimes`.
  std::shared_ptr<EventCache> of(CUcontext context);

  /// Drops the cache of a destroyed context, whose events the driver has destroyed too. The fences
  /// that still refer to the cache then count as passed.
  void forget(CUcontext ended);

 private:
  SpinLock lock_;
  std::map<CUcontext, std::shared_ptr<EventCache>> caches_ GUARDED_BY(lock_);
};

/// A fence that passes when its own event has completed and the fence `rest`, if any, has passed. A
/// chain of these covers a context and its peers.
class EventFence final : public Fence {
 public:
  explicit EventFence(std::shared_ptr<EventCache> cache, std::unique_ptr<Fence> rest = nullptr)
      : cache_(std::move(cache)), rest_(std::move(rest)) {}
  ~EventFence() override;

  /// Records the event after the work that is queued in `stream`, which must belong to the cache's
  /// context. The caller must hold `context_lifetimes`.
  ///
  /// A null `stream` means all work in the context (`cuCtxRecordEvent`). That needs CUDA 12.5, and
  /// the caller must also hold a `NoCaptureGuard`.
  CUresult record(CUstream stream);

  bool passed() noexcept override {
    return call_on_event(driver().cuEventQuery) && (!rest_ || rest_->passed());
  }
  bool wait() noexcept override {
    const NoCancellation no_cancellation;
    return call_on_event(driver().cuEventSynchronize) && (!rest_ || rest_->wait());
  }
  bool release_behind(const Extent& extent) noexcept override {
    return stream_ != nullptr && driver().cuMemFreeAsync(extent.base, stream_) == CUDA_SUCCESS;
  }

 private:
  /// Makes a driver call on the event, in the event's context. Returns true if the call succeeded,
  /// or if the context has been destroyed and the event with it.
  bool call_on_event(const DriverCall<CUresult(CUevent)>& call) const noexcept;

  std::shared_ptr<EventCache> cache_;
  std::unique_ptr<Fence> rest_;
  CUevent event_ = nullptr;
  CUstream stream_ = nullptr;
};

}  // namespace spillway
