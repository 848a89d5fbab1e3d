#include "interpose/driver/stream_fences.h"

#include "interpose/driver/captures.h"
#include "interpose/driver/context_lifetimes.h"

namespace spillway {
namespace {

class StreamFence final : public Fence {
 public:
  StreamFence(CUstream stream, std::shared_ptr<std::atomic<bool>> context_has_ended)
      : stream_(stream), context_has_ended_(std::move(context_has_ended)) {}
  StreamFence(const StreamFence&) = delete;
  StreamFence& operator=(const StreamFence&) = delete;
  ~StreamFence() override {
    if (event_ != nullptr) succeeds(driver().cuEventDestroy_v2);
  }

  /// An event has to be of its stream's context.
  CUresult record(CUcontext context) {
    const CUresult created = in_context(
        context, [&] { return driver().cuEventCreate(&event_, CU_EVENT_DISABLE_TIMING); });
    return created != CUDA_SUCCESS ? created : driver().cuEventRecord(event_, stream_);
  }

  bool passed() noexcept override { return succeeds(driver().cuEventQuery); }
  bool wait() noexcept override { return succeeds(driver().cuEventSynchronize); }

  bool release_behind(const Extent& extent) noexcept override {
    return driver().cuMemFreeAsync(extent.base, stream_) == CUDA_SUCCESS;
  }

 private:
  bool succeeds(const DriverCall<CUresult(CUevent)>& call) const noexcept {
    const std::shared_lock alive(context_lifetimes);
    const RelaxedCaptureMode relaxed;
    return *context_has_ended_ || call(event_) == CUDA_SUCCESS;
  }

  CUstream stream_;
  std::shared_ptr<std::atomic<bool>> context_has_ended_;
  CUevent event_ = nullptr;
};

}  // namespace

CUresult StreamFences::set(CUstream stream, std::unique_ptr<Fence>& fence) {
  const std::shared_lock alive(context_lifetimes);
  CUcontext context = context_of(stream);

  std::unique_lock locked(mutex_);
  auto& has_ended = has_ended_[context];
  if (has_ended == nullptr) has_ended = std::make_shared<std::atomic<bool>>();
  auto made = std::make_unique<StreamFence>(stream, has_ended);
  locked.unlock();

  const CUresult result = made->record(context);
  fence = std::move(made);
  return result;
}

void StreamFences::forget(CUcontext ended) {
  const std::lock_guard locked(mutex_);
  const auto entry = has_ended_.extract(ended);
  if (entry && entry.mapped() != nullptr) *entry.mapped() = true;
}

}  // namespace spillway
