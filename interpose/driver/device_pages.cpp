#include "interpose/driver/device_pages.h"

#include <algorithm>

#include "interpose/driver/captures.h"
#include "interpose/driver/fences.h"
#include "pools/sizing.h"
#include "report/log.h"

namespace spillway {
namespace {

Status synchronize(CUcontext context) {
  const Captures::Absence no_capture;
  if (!no_capture) return Status::cannot_wait;
  const Driver& real = driver();
  const CUresult result = real.cuCtxSynchronize_v2.address != nullptr
                              ? real.cuCtxSynchronize_v2(context)
                              : in_context(context, real.cuCtxSynchronize);
  // A capture can begin by a call that is newer than our table.
  return result == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED ? Status::cannot_wait : to_status(result);
}

/// Any other error is passing, or is one that the free's wait will give the program.
void explain_waiting(CUresult result) {
  static Once once;
  if (result != missing_call && result != CUDA_ERROR_NOT_SUPPORTED) return;
  once.warn(
      "SPILLWAY_FREE=deferred needs context events, which came with CUDA 12.5; this driver %s, so "
      "frees wait for the device",
      result == missing_call ? "lacks them" : "gives CUDA_ERROR_NOT_SUPPORTED");
}

}  // namespace

Status DevicePages::acquire(size_t bytes, Extent& extent) {
  const std::shared_lock alive(context_lifetimes);
  CUdeviceptr base = 0;
  const CUresult result = driver().cuMemAlloc_v2(&base, bytes);
  extent = {.base = base, .size = sizing::footprint(bytes), .lifetime = lifetime()};
  return to_status(result);
}

void DevicePages::release(const Extent& extent) noexcept {
  const std::shared_lock alive(context_lifetimes);
  if (!still_owns(extent)) return;
  const RelaxedCaptureMode relaxed;
  const CUresult result =
      in_context(context_, [&] { return insist(driver().cuMemFree_v2, extent.base); });
  if (result != CUDA_SUCCESS) {
    log(LogLevel::info, "the driver kept a page of %zu bytes: error %d", extent.size, result);
  }
}

[[gnu::flatten]] Status DevicePages::wait() {
  if (const Status status = synchronize(context_); status != Status::ok) return status;
  return peer_slots_.load(std::memory_order_acquire) == 0 ? Status::ok : wait_for_peers();
}

template <class Visit>
Status DevicePages::for_each_peer(Visit visit) {
  for (size_t slot = 0; slot < peer_slots_; ++slot) {
    std::unique_lock locked(peers_mutex_);
    CUcontext peer = peers_[slot];
    locked.unlock();
    if (peer == nullptr) continue;
    if (const Status status = visit(peer); status != Status::ok) return status;
  }
  return Status::ok;
}

[[gnu::noinline]] Status DevicePages::wait_for_peers() {
  const std::shared_lock alive(context_lifetimes);
  return for_each_peer(synchronize);
}

std::unique_ptr<Fence> DevicePages::fence(const Extent& page) noexcept try {
  const std::shared_lock alive(context_lifetimes);
  const Captures::Absence no_capture;
  if (!no_capture || !still_owns(page)) return nullptr;
  auto made = std::make_unique<ContextFence>();
  const auto add = [&](CUcontext context) { return to_status(made->add(events_.of(context))); };
  Status status = add(context_);
  if (status == Status::ok) status = for_each_peer(add);
  if (status == Status::ok) return made;
  if (defers_frees_) explain_waiting(to_result(status));
  return nullptr;
} catch (const std::exception&) {
  return nullptr;
}

Status DevicePages::rehearse() {
  const std::shared_lock alive(context_lifetimes);
  return to_status(in_context(context_, [] {
    CUdeviceptr trifle = 0;
    const CUresult result = driver().cuMemAlloc_v2(&trifle, 1);
    if (result != CUDA_SUCCESS) return result == CUDA_ERROR_OUT_OF_MEMORY ? CUDA_SUCCESS : result;
    const RelaxedCaptureMode relaxed;
    return insist(driver().cuMemFree_v2, trifle);
  }));
}

Status DevicePages::free_bytes(size_t& bytes) {
  size_t total = 0;
  return to_status(driver().cuMemGetInfo_v2(&bytes, &total));
}

Status DevicePages::free_bytes_beside(const Extent& page, size_t& bytes) {
  const std::shared_lock alive(context_lifetimes);
  if (!still_owns(page)) return to_status(CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return to_status(in_context(context_, [&] { return to_result(free_bytes(bytes)); }));
}

CUresult DevicePages::make_copies_synchronous() {
  const std::shared_lock alive(context_lifetimes);
  return in_context(context_, [] {
    unsigned flags = 0;
    if (const CUresult result = insist(driver().cuCtxGetFlags, &flags)) return result;
    if ((flags & CU_CTX_SYNC_MEMOPS) != 0) return CUDA_SUCCESS;
    return insist(driver().cuCtxSetFlags, flags | CU_CTX_SYNC_MEMOPS);
  });
}

void DevicePages::add_peer(CUcontext peer) {
  const std::lock_guard locked(peers_mutex_);
  if (const auto vacant = std::ranges::find(peers_, nullptr); vacant != peers_.end()) {
    *vacant = peer;
  } else {
    peers_.push_back(peer);
    peer_slots_ = peers_.size();
  }
}

void DevicePages::remove_peer(CUcontext peer) noexcept {
  const std::lock_guard locked(peers_mutex_);
  std::ranges::replace(peers_, peer, nullptr);
}

void DevicePages::end() noexcept {
  ++lifetime_;
  const std::lock_guard locked(peers_mutex_);
  std::ranges::fill(peers_, nullptr);
}

}  // namespace spillway
