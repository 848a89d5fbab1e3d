#include "interpose/spill/tier_backend.h"

#include "interpose/sync/captures.h"

namespace spillway {

Status TierBackend::acquire(GrowthPlan& plan) {
  static std::atomic<std::uint64_t> last_serial{0};
  const RelaxedCaptureMode relaxed;
  const bool may_wait = plan.call != Call::async;
  const SpillTier* tier =
      plan.evictable ? tiers_.evictable(may_wait) : tiers_.choose(plan.why_not, may_wait);
  Extent& extent = plan.extents.front();
  if (tier != nullptr && !tier->splits) extent.host_bytes = extent.size;
  if (tier == nullptr || !budget_.reserve(extent.host_bytes, plan.why_not)) {
    return Status::out_of_memory;
  }

  std::shared_lock alive(context_lifetimes);
  extent.lifetime = context_.lifetime();
  extent.serial = ++last_serial;
  const CUresult result = tier->place(tiers_.device(), extent);
  if (result == CUDA_SUCCESS) prefetch_device_part(extent);
  alive.unlock();
  if (result != CUDA_SUCCESS) {
    budget_.cancel(extent.host_bytes);
    plan.why_not = std::string("allocating ") + tier->name + " memory gave " + error_name(result);
    return Status::out_of_memory;
  }
  try {
    budget_.placed(extent, tier == &pinned_tier);
  } catch (...) {
    budget_.cancel(extent.host_bytes);
    release(extent);
    throw;
  }
  return Status::ok;
}

/// If this fails, the part still moves to the device, a fault at a time as kernels touch it.
void TierBackend::prefetch_device_part(const Extent& extent) noexcept {
  CUstream stream = nullptr;
  if (extent.device_bytes() == 0 || stream_.find(stream) != CUDA_SUCCESS) return;
  driver().cuMemPrefetchAsync(extent.base, extent.device_bytes(), tiers_.device(), stream);
}

bool TierBackend::finish_prefetches() noexcept {
  const std::shared_lock alive(context_lifetimes);
  const RelaxedCaptureMode relaxed;
  return stream_.exists() && stream_.wait() == CUDA_SUCCESS;
}

void TierBackend::release(const Extent& extent) noexcept {
  const std::shared_lock alive(context_lifetimes);
  {
    const LockGuard locked(moving_);
    budget_.removed(extent);
  }
  const SpillTier& tier = tier_of(extent);
  if (!context_.still_owns(extent)) return tier.outlives_context ? tier.unmap(extent) : void();
  const RelaxedCaptureMode relaxed;
  stream_.wait();  // It may still be moving.
  if (tier.outlives_context) return tier.unmap(extent);
  in_context(context_.handle(), [&] {
    tier.unmap(extent);
    return CUDA_SUCCESS;
  });
}

bool TierBackend::can_move() const noexcept {
  const SpillTier* tier = tiers_.expected();
  return tier != nullptr && tier->splits;
}

bool TierBackend::migrate(const Extent& extent, size_t host_bytes, bool is_in_order,
                          auto start) noexcept try {
  const std::shared_lock alive(context_lifetimes);
  const LockGuard locked(moving_);
  if (!context_.still_owns(extent) || !budget_.holds(extent)) return false;
  const size_t leaving = saturating_sub(host_bytes, extent.host_bytes);
  if (std::string why_not; leaving > 0 && !budget_.reserve(leaving, why_not)) return false;

  const RelaxedCaptureMode relaxed;
  const CUresult result = in_context(context_.handle(), [&] {
    CUstream stream = nullptr;
    if (const CUresult found = retry_once([&] { return stream_.find(stream); })) return found;
    return start(stream);
  });
  if (result == CUDA_SUCCESS) budget_.moved(extent, host_bytes, is_in_order);
  budget_.cancel(leaving);
  if (result != CUDA_SUCCESS) {
    log(LogLevel::debug, "device %d: moving spilled memory gave error %d", tiers_.device(), result);
  } else if (leaving > 0 || !is_in_order) {
    stream_.wait();
  }
  return result == CUDA_SUCCESS;
} catch (const std::exception&) {
  return false;
}

bool TierBackend::move(const Extent& extent, size_t host_bytes) noexcept {
  return migrate(extent, host_bytes, true, [&](CUstream stream) {
    return move_host_boundary(tiers_.device(), extent, host_bytes, stream);
  });
}

bool TierBackend::move_part(const Extent& extent, size_t offset, size_t bytes,
                            bool to_host) noexcept {
  const NoCaptureGuard no_capture;
  return no_capture && tier_of(extent).splits &&
         migrate(extent, extent.host_bytes + (to_host ? bytes : -bytes), false,
                 [&](CUstream stream) {
                   return move_range(tiers_.device(), extent.base + offset, bytes, to_host, stream);
                 });
}

}  // namespace spillway
