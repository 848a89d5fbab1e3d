#include "interpose/sync/fences.h"

#include <algorithm>

#include "interpose/sync/context_lifetimes.h"

namespace spillway {
namespace {

class StreamFence final : public Fence {
 public:
  StreamFence(CUstream stream, std::shared_ptr<EventCache> cache)
      : stream_(stream), event_(std::move(cache)) {}

  CUresult record() { return event_.record(stream_); }

  bool passed() noexcept override { return event_.passed(); }
  bool wait() noexcept override { return event_.wait(); }

  bool release_behind(const Extent& extent) noexcept override {
    return driver().cuMemFreeAsync(extent.base, stream_) == CUDA_SUCCESS;
  }

 private:
  CUstream stream_;
  CachedEvent event_;
};

}  // namespace

CUresult set_stream_fence(EventCaches& caches, CUstream stream, std::unique_ptr<Fence>& fence) {
  const std::shared_lock alive(context_lifetimes);
  auto made = std::make_unique<StreamFence>(stream, caches.of(context_of(stream)));
  const CUresult result = made->record();
  fence = std::move(made);
  return result;
}

bool ContextFence::passed() noexcept { return std::ranges::all_of(events_, &CachedEvent::passed); }
bool ContextFence::wait() noexcept { return std::ranges::all_of(events_, &CachedEvent::wait); }

}  // namespace spillway
