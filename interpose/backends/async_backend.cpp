#include "interpose/backends/async_backend.h"

#include "interpose/sync/captures.h"

namespace spillway {

Status AsyncBackend::acquire(GrowthPlan& plan) {
  const std::shared_lock alive(context_lifetimes);
  const RelaxedCaptureMode relaxed;
  Extent& extent = plan.extents.front();
  extent.lifetime = used_in_ = context_.lifetime();
  CUstream stream = nullptr;
  const auto find_stream = [&] { return stream_.find(stream); };
  const CUresult found =
      stream_.exists() ? find_stream() : in_context(context_.handle(), find_stream);
  return to_status(found != CUDA_SUCCESS ? found
                                         : pool_.allocate(this, stream, plan.most_held, extent));
}

void AsyncBackend::release(const Extent& extent) noexcept {
  const std::shared_lock alive(context_lifetimes);
  if (!context_.still_owns(extent)) return;
  const RelaxedCaptureMode relaxed;
  pool_.free(extent.base);
  if (!pool_.releases_by_itself()) return;
  stream_.wait();  // The driver applies its threshold at a wait.
  pool_.refresh();
}

void AsyncBackend::trim_to(size_t bytes) noexcept {
  const RelaxedCaptureMode relaxed;
  pool_.trim_to(bytes);
}

void AsyncBackend::end() noexcept {
  if (!stream_.exists()) return;
  stream_.end();
  const RelaxedCaptureMode relaxed;
  pool_.free_all_of(this);
  pool_.trim_to(0);
}

}  // namespace spillway
