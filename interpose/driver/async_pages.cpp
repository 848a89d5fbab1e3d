#include "interpose/driver/async_pages.h"

#include "interpose/driver/captures.h"

namespace spillway {

Status AsyncPages::draw(size_t bytes, size_t most_held, Extent& extent) {
  const std::shared_lock alive(context_lifetimes);
  const RelaxedCaptureMode relaxed;
  extent = {.size = bytes, .lifetime = drawn_in_ = context_.lifetime()};
  CUstream stream = nullptr;
  const auto find_stream = [&] { return stream_.find(stream); };
  const CUresult found =
      stream_.exists() ? find_stream() : in_context(context_.context(), find_stream);
  return to_status(found != CUDA_SUCCESS ? found : pool_.allocate(this, stream, most_held, extent));
}

void AsyncPages::put_back(const Extent& extent) noexcept {
  const std::shared_lock alive(context_lifetimes);
  if (!context_.still_owns(extent)) return;
  const RelaxedCaptureMode relaxed;
  pool_.free(extent.base);
  if (!pool_.releases_by_itself()) return;
  stream_.wait();  // The driver applies its threshold at a wait.
  pool_.refresh();
}

void AsyncPages::trim_to(size_t bytes) noexcept {
  const RelaxedCaptureMode relaxed;
  pool_.trim_to(bytes);
}

void AsyncPages::end() noexcept {
  if (!stream_.exists()) return;
  stream_.end();
  const RelaxedCaptureMode relaxed;
  pool_.free_all_of(this);
  pool_.trim_to(0);
}

}  // namespace spillway
