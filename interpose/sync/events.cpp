#include "interpose/sync/events.h"

#include "interpose/sync/captures.h"
#include "interpose/sync/context_lifetimes.h"

namespace spillway {
namespace {

constexpr size_t most_spares = 256;

}  // namespace

CachedEvent::~CachedEvent() {
  if (handle_ == nullptr) return;
  try {
    const LockGuard locked(cache_->lock);
    if (cache_->spares.size() < most_spares) {
      cache_->spares.push_back(handle_);
      return;
    }
  } catch (const std::exception&) {
    // It is destroyed instead.
  }
  succeeds(driver().cuEventDestroy_v2);
}

CUresult CachedEvent::borrow() {
  {
    const LockGuard locked(cache_->lock);
    if (!cache_->spares.empty()) {
      handle_ = cache_->spares.back();
      cache_->spares.pop_back();
      return CUDA_SUCCESS;
    }
  }
  return in_context(cache_->context,
                    [&] { return driver().cuEventCreate(&handle_, CU_EVENT_DISABLE_TIMING); });
}

CUresult CachedEvent::record(CUstream stream) {
  const CUresult borrowed = borrow();
  return borrowed != CUDA_SUCCESS ? borrowed : driver().cuEventRecord(handle_, stream);
}

CUresult CachedEvent::record_whole_context() {
  if (driver().cuCtxRecordEvent.address == nullptr) return missing_call;
  const CUresult borrowed = borrow();
  return borrowed != CUDA_SUCCESS ? borrowed : driver().cuCtxRecordEvent(cache_->context, handle_);
}

bool CachedEvent::succeeds(const DriverCall<CUresult(CUevent)>& call) const noexcept {
  const std::shared_lock alive(context_lifetimes);
  if (cache_->has_ended) return true;
  const RelaxedCaptureMode relaxed;
  return in_context(cache_->context, [&] { return call(handle_); }) == CUDA_SUCCESS;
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
