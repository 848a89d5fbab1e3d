#include "interpose/sync/events.h"

#include "interpose/sync/captures.h"
#include "interpose/sync/context_lifetimes.h"

namespace spillway {

EventFence::~EventFence() {
  constexpr size_t most_spares = 256;
  if (event_ == nullptr) return;
  try {
    const LockGuard locked(cache_->lock);
    if (cache_->spares.size() < most_spares) {
      cache_->spares.push_back(event_);
      return;
    }
  } catch (const std::exception&) {
    // The cache couldn't grow, so the event is destroyed below.
  }
  call_on_event(driver().cuEventDestroy_v2);
}

CUresult EventFence::record(CUstream stream) {
  if (stream == nullptr && driver().cuCtxRecordEvent.address == nullptr) return missing_call;
  if (const LockGuard locked(cache_->lock); !cache_->spares.empty()) {
    event_ = cache_->spares.back();
    cache_->spares.pop_back();
  }
  const auto create = [&] { return driver().cuEventCreate(&event_, CU_EVENT_DISABLE_TIMING); };
  if (const CUresult result =
          event_ == nullptr ? in_context(cache_->context, create) : CUDA_SUCCESS)
    return result;
  stream_ = stream;
  if (stream == nullptr) return driver().cuCtxRecordEvent(cache_->context, event_);
  return driver().cuEventRecord(event_, stream);
}

bool EventFence::call_on_event(const DriverCall<CUresult(CUevent)>& call) const noexcept {
  const std::shared_lock alive(context_lifetimes);
  if (cache_->has_ended) return true;
  const RelaxedCaptureMode relaxed;
  return in_context(cache_->context, [&] { return call(event_); }) == CUDA_SUCCESS;
}

std::shared_ptr<EventCache> EventCaches::of(CUcontext context) {
  const LockGuard locked(lock_);
  auto& cache = caches_[context];
  if (cache == nullptr) cache = std::make_shared<EventCache>(context);
  return cache;
}

void EventCaches::forget(CUcontext ended) {
  const LockGuard locked(lock_);
  const auto entry = caches_.extract(ended);
  if (entry && entry.mapped() != nullptr) entry.mapped()->has_ended = true;
}

}  // namespace spillway
