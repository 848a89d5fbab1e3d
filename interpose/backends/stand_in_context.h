// The `DriverContext` of a context's heap of stand-ins. A stand-in is a block that Spillway serves
// in place of a block of a stream-ordered pool (`cuMemAllocAsync`). Such blocks outlive the
// context, so every call here must also work after the context has been destroyed.
#pragma once

#include "interpose/backends/cuda_context.h"
#include "interpose/sync/captures.h"

namespace spillway {

class StandInContext final : public DriverContext {
 public:
  explicit StandInContext(CudaContext& context) : context_(context) {}

  std::uint64_t lifetime() const noexcept override { return context_.lifetime(); }
  bool is_live() const noexcept override { return context_.is_live(); }

  /// Doesn't synchronize, as `cuMemFree` doesn't for stream-ordered memory: CUDA requires the
  /// program to make sure that the block's work has ended before that call.
  Status wait() override { return Captures::any() ? Status::cannot_wait : Status::ok; }

  Status probe_alloc_allowed() override {
    const std::shared_lock alive(context_lifetimes);
    CUcontext context = is_live() ? context_.handle() : current_context();
    return context != nullptr ? to_status(probe_allocation(context)) : Status::ok;
  }

  /// Ignores the caller's lifetime, because a stand-in stays valid across lifetimes. A destroyed
  /// context has no queued work, so it gets a fence that has already passed.
  std::unique_ptr<Fence> fence(std::uint64_t /*lifetime*/) noexcept override {
    // Read the lifetime before `is_live`. If the context ends in between, the value is stale and
    // `CudaContext::fence` rejects it.
    const std::uint64_t now = lifetime();
    if (is_live()) return context_.fence(now);
    return std::unique_ptr<Fence>(new (std::nothrow) PassedFence);
  }

  Status free_bytes(size_t& bytes, std::optional<std::uint64_t> requested_lifetime) override {
    const std::uint64_t now = lifetime();
    if (!is_live()) return to_status(CUDA_ERROR_CONTEXT_IS_DESTROYED);
    return context_.free_bytes(bytes, requested_lifetime ? std::optional(now) : std::nullopt);
  }

 private:
  CudaContext& context_;
};

}  // namespace spillway
