#include "interpose/driver/events.h"

#include "interpose/driver/captures.h"
#include "interpose/driver/context_lifetimes.h"

namespace spillway {
namespace {

constexpr size_t most_spares = 256;

}  // namespace

LentEvent::~LentEvent() {
  if (handle_ == nullptr) return;
  try {
    const std::lock_guard locked(stock_->lock);
    if (stock_->spares.size() < most_spares) {
      stock_->spares.push_back(handle_);
      return;
    }
  } catch (const std::exception&) {
    // It can't be kept, then.
  }
  succeeds(driver().cuEventDestroy_v2);
}

CUresult LentEvent::borrow() {
  {
    const std::lock_guard locked(stock_->lock);
    if (!stock_->spares.empty()) {
      handle_ = stock_->spares.back();
      stock_->spares.pop_back();
      return CUDA_SUCCESS;
    }
  }
  return in_context(stock_->context,
                    [&] { return driver().cuEventCreate(&handle_, CU_EVENT_DISABLE_TIMING); });
}

CUresult LentEvent::record(CUstream stream) {
  const CUresult borrowed = borrow();
  return borrowed != CUDA_SUCCESS ? borrowed : driver().cuEventRecord(handle_, stream);
}

CUresult LentEvent::record_whole_context() {
  if (driver().cuCtxRecordEvent.address == nullptr) return missing_call;
  const CUresult borrowed = borrow();
  return borrowed != CUDA_SUCCESS ? borrowed : driver().cuCtxRecordEvent(stock_->context, handle_);
}

bool LentEvent::succeeds(const DriverCall<CUresult(CUevent)>& call) const noexcept {
  const std::shared_lock alive(context_lifetimes);
  if (stock_->has_ended) return true;
  const RelaxedCaptureMode relaxed;
  return in_context(stock_->context, [&] { return call(handle_); }) == CUDA_SUCCESS;
}

std::shared_ptr<EventStock> EventStocks::of(CUcontext context) {
  const std::lock_guard locked(lock_);
  auto& stock = stocks_[context];
  if (stock == nullptr) stock = std::make_shared<EventStock>(context);
  return stock;
}

void EventStocks::forget(CUcontext ended) {
  const std::lock_guard locked(lock_);
  const auto entry = stocks_.extract(ended);
  if (entry && entry.mapped() != nullptr) entry.mapped()->has_ended = true;
}

}  // namespace spillway
