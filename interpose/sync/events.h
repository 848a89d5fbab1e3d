// A cache of CUDA events for each context.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "interpose/driver/driver.h"
#include "pools/base/spin_lock.h"

namespace spillway {

/// The events of one context, for one lifetime of its handle.
struct EventCache {
  explicit EventCache(CUcontext context) : context(context) {}

  CUcontext context;
  std::atomic<bool> has_ended{false};
  SpinLock lock;
  std::vector<CUevent> spares GUARDED_BY(lock);
};

/// Goes back to its cache when it is destroyed.
class CachedEvent {
 public:
  explicit CachedEvent(std::shared_ptr<EventCache> cache) : cache_(std::move(cache)) {}
  CachedEvent(const CachedEvent&) = delete;
  CachedEvent& operator=(const CachedEvent&) = delete;
  ~CachedEvent();

  /// These need `context_lifetimes`. The stream must be of the cache's context.
  CUresult record(CUstream stream);
  CUresult record_whole_context();

  /// Both are true if the context has ended.
  bool passed() const noexcept { return succeeds(driver().cuEventQuery); }
  bool wait() const noexcept { return succeeds(driver().cuEventSynchronize); }

 private:
  CUresult borrow();
  bool succeeds(const DriverCall<CUresult(CUevent)>& call) const noexcept;

  std::shared_ptr<EventCache> cache_;
  CUevent handle_ = nullptr;
};

class EventCaches {
 public:
  /// Needs `context_lifetimes`.
  std::shared_ptr<EventCache> of(CUcontext context);

  /// The context's work is over, and its events have gone with it.
  void forget(CUcontext ended);

 private:
  SpinLock lock_;
  std::map<CUcontext, std::shared_ptr<EventCache>> caches_ GUARDED_BY(lock_);
};

}  // namespace spillway
