#include "interpose/backends/cuda_context.h"

#include <algorithm>

#include "interpose/sync/captures.h"
#include "pools/core/sizing.h"
#include "report/base/log.h"

namespace spillway {
namespace {

/// Waits for all work in `context`. Returns `cannot_wait` during a stream capture, which
/// synchronizing would invalidate.
Status synchronize(CUcontext context) {
  const NoCaptureGuard no_capture;
  if (!no_capture) return Status::cannot_wait;
  const Driver& real = driver();
  const CUresult result = real.cuCtxSynchronize_v2.address != nullptr
                              ? real.cuCtxSynchronize_v2(context)
                              : in_context(context, real.cuCtxSynchronize);
  // `Captures` misses a capture that was begun by a driver call too new for Spillway to hook.
  return result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED ? Status::cannot_wait : to_status(result);
}

/// Warns once if the driver lacks the context events that deferred frees need. Other errors get no
/// warning: they are temporary, or the free will return them to the program when it synchronizes.
void warn_if_frees_cannot_be_deferred(CUresult result) {
  if (result != missing_call && result != CUDA_ERROR_NOT_SUPPORTED) return;
  WARN_ONCE(
      "SPILLWAY_FREE=deferred needs context events, which were added in CUDA 12.5; this driver %s, "
      "so each free waits for the device",
      result == missing_call ? "lacks them" : "returns CUDA_ERROR_NOT_SUPPORTED");
}

}  // namespace

Status PlainBackend::acquire(GrowthPlan& plan) {
  const std::shared_lock alive(context_lifetimes);
  Extent& extent = plan.extents.front();
  CUdeviceptr base = 0;
  const CUresult result = driver().cuMemAlloc_v2(&base, extent.size);
  extent = {.base = base, .size = sizing::footprint(extent.size), .lifetime = context_.lifetime()};
  return to_status(result);
}

void PlainBackend::release(const Extent& extent) noexcept {
  const NoCancellation no_cancellation;
  const std::shared_lock alive(context_lifetimes);
  if (!context_.still_owns(extent)) return;
  const RelaxedCaptureMode relaxed;
  const CUresult result =
      in_context(context_.handle(), [&] { return retry_once(driver().cuMemFree_v2, extent.base); });
  if (result != CUDA_SUCCESS) {
    log(LogLevel::info, "the driver didn't free a page of %zu bytes: cuMemFree returned error %d",
        extent.size, result);
  }
}

/// `cuMemFree` would wait for all work in the context, so this frees in Spillway's private stream
/// and waits only for that stream. If that fails, it falls back to `release`.
void PlainBackend::release_at_once(const Extent& extent) noexcept {
  if (const std::shared_lock alive(context_lifetimes); context_.still_owns(extent)) {
    const RelaxedCaptureMode relaxed;
    const auto free = [&] {
      CUstream stream = context_.own_stream();
      if (stream == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
      const CUresult result = retry_once(driver().cuMemFreeAsync, extent.base, stream);
      context_.synchronize_own_stream();
      return result;
    };
    if (in_context(context_.handle(), free) == CUDA_SUCCESS) return;
  }
  release(extent);
}

CUstream CudaContext::own_stream() noexcept {
  CUstream stream = nullptr;
  const auto find = [&] { return retry_once([&] { return stream_.find(stream); }); };
  // Create the stream with this context current. The thread may have a green context current, and a
  // stream created there would be destroyed with the green context.
  if (is_live_) stream_.exists() ? find() : in_context(context_, find);
  return stream;
}

[[gnu::flatten]] Status CudaContext::wait() {
  if (const Status status = synchronize(context_); status != Status::ok) return status;
  return peer_slots_.load(std::memory_order_acquire) == 0 ? Status::ok : wait_for_peers();
}

template <class Visit>
Status CudaContext::for_each_peer(Visit visit) {
  for (size_t slot = 0; slot < peer_slots_; ++slot) {
    CUcontext peer = [&] {
      const LockGuard locked(peers_mutex_);
      return peers_[slot];
    }();
    if (peer == nullptr) continue;
    if (const Status status = visit(peer); status != Status::ok) return status;
  }
  return Status::ok;
}

[[gnu::noinline]] Status CudaContext::wait_for_peers() {
  const std::shared_lock alive(context_lifetimes);
  return for_each_peer(synchronize);
}

std::unique_ptr<Fence> CudaContext::fence(std::uint64_t lifetime) noexcept try {
  const std::shared_lock alive(context_lifetimes);
  const NoCaptureGuard no_capture;
  if (!no_capture || lifetime != lifetime_) return nullptr;
  // Build a chain of events: one for this context, and one for each peer.
  std::unique_ptr<EventFence> made;
  const auto add = [&](CUcontext context) {
    made = std::make_unique<EventFence>(events_.of(context), std::move(made));
    return to_status(made->record(nullptr));
  };
  Status status = add(context_);
  if (status == Status::ok) status = for_each_peer(add);
  if (status == Status::ok) return made;
  if (defers_frees_) warn_if_frees_cannot_be_deferred(to_result(status));
  return nullptr;
} catch (const std::exception&) {
  return nullptr;
}

CUresult probe_allocation(CUcontext context) {
  return in_context(context, [] {
    CUdeviceptr byte = 0;
    const CUresult result = driver().cuMemAlloc_v2(&byte, 1);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_OUT_OF_MEMORY) return result;
    // A free during a capture relies on the synchronization in the `cuMemFree` below. So a full
    // device must still yield a byte to free, and managed memory needs no room on the device.
    if (result != CUDA_SUCCESS &&
        driver().cuMemAllocManaged(&byte, 1, CU_MEM_ATTACH_GLOBAL) != CUDA_SUCCESS) {
      return CUDA_SUCCESS;
    }
    const RelaxedCaptureMode relaxed;
    return retry_once(driver().cuMemFree_v2, byte);
  });
}

Status CudaContext::probe_alloc_allowed() {
  const std::shared_lock alive(context_lifetimes);
  return to_status(probe_allocation(context_));
}

Status CudaContext::free_bytes(size_t& bytes, std::optional<std::uint64_t> lifetime) {
  size_t total = 0;
  const auto ask = [&] { return driver().cuMemGetInfo_v2(&bytes, &total); };
  if (!lifetime) return to_status(ask());
  const std::shared_lock alive(context_lifetimes);
  return to_status(*lifetime == lifetime_ ? in_context(context_, ask)
                                          : CUDA_ERROR_CONTEXT_IS_DESTROYED);
}

CUresult CudaContext::make_copies_synchronous() {
  const std::shared_lock alive(context_lifetimes);
  return in_context(context_, [] {
    unsigned flags = 0;
    if (const CUresult result = retry_once(driver().cuCtxGetFlags, &flags)) return result;
    if ((flags & CU_CTX_SYNC_MEMOPS) != 0) return CUDA_SUCCESS;
    return retry_once(driver().cuCtxSetFlags, flags | CU_CTX_SYNC_MEMOPS);
  });
}

void CudaContext::add_peer(CUcontext peer) {
  const LockGuard locked(peers_mutex_);
  if (const auto vacant = std::ranges::find(peers_, nullptr); vacant != peers_.end()) {
    *vacant = peer;
  } else {
    peers_.push_back(peer);
    peer_slots_ = peers_.size();
  }
}

void CudaContext::remove_peer(CUcontext peer) noexcept {
  const LockGuard locked(peers_mutex_);
  std::ranges::replace(peers_, peer, nullptr);
}

void CudaContext::end() noexcept {
  is_live_ = false;
  ++lifetime_;
  stream_.end();
  const LockGuard locked(peers_mutex_);
  std::ranges::fill(peers_, nullptr);
}

}  // namespace spillway
