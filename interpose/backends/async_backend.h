// One context's blocks from its device's async pool.
#pragma once

#include "interpose/backends/async_pool.h"
#include "interpose/backends/cuda_context.h"
#include "interpose/sync/own_stream.h"

namespace spillway {

class AsyncBackend final : public DriverPoolBackend {
 public:
  AsyncBackend(CudaContext& context, AsyncPool& pool) : context_(context), pool_(pool) {}

  Status acquire(GrowthPlan& plan) override;
  void release(const Extent& extent) noexcept override;
  void trim_to(size_t bytes) noexcept override;
  bool is_idle() noexcept override { return context_.is_idle(used_in_); }
  size_t held() const noexcept override { return pool_.held(); }
  void refresh() noexcept override { pool_.refresh(); }

  /// Needs `context_lifetimes` exclusively.
  void end() noexcept;

 private:
  CudaContext& context_;
  AsyncPool& pool_;
  OwnStream stream_;
  std::atomic<std::uint64_t> used_in_{
      unlimited};  ///< The context's lifetime at the last `acquire`.
};

}  // namespace spillway
