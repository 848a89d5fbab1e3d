// The backend for SPILLWAY_POOL=async. It gets one context's segments from the private
// stream-ordered pool (`AsyncPool`) that all contexts of the device share. The driver's pool caches
// freed memory by itself, so this backend is also a `BackendCache`.
#pragma once

#include "interpose/backends/async_pool.h"
#include "interpose/backends/cuda_context.h"
#include "interpose/sync/captures.h"
#include "interpose/sync/own_stream.h"
#include "pools/core/sizing.h"

namespace spillway {

class AsyncBackend final : public Backend, public BackendCache {
 public:
  AsyncBackend(CudaContext& context, AsyncPool& pool)
      : Backend({.has_own_cache = true, .most_extra = sizing::driver_pool_step}),
        context_(context),
        pool_(pool) {}

  BackendCache* cache() noexcept override { return this; }

  Status acquire(GrowthPlan& plan) override {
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

  void release(const Extent& extent) noexcept override {
    const std::shared_lock alive(context_lifetimes);
    if (!context_.still_owns(extent)) return;
    const RelaxedCaptureMode relaxed;
    pool_.free(extent.base);
    if (!pool_.releases_by_itself()) return;
    stream_.wait();  // The driver applies a pool's release threshold only at a synchronization.
    pool_.refresh();
  }

  void trim_to(size_t bytes) noexcept override {
    const RelaxedCaptureMode relaxed;
    pool_.trim_to(bytes);
  }

  bool is_idle() noexcept override { return context_.is_idle(used_in_); }
  size_t held() const noexcept override { return pool_.held(); }
  void refresh() noexcept override { pool_.refresh(); }

  /// Frees all of the context's blocks after the context has been destroyed. The driver would keep
  /// them, but the program expects `cuMemAlloc` memory to end with its context. The caller must
  /// hold `context_lifetimes` exclusively.
  void end() noexcept {
    if (!stream_.exists()) return;
    stream_.end();
    const RelaxedCaptureMode relaxed;
    pool_.free_all_of(this);
    pool_.trim_to(0);
  }

 private:
  CudaContext& context_;
  AsyncPool& pool_;
  OwnStream stream_;

  /// The context's lifetime at the latest `acquire`.
  std::atomic<std::uint64_t> used_in_{unlimited};
};

}  // namespace spillway
