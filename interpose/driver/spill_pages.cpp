#include "interpose/driver/spill_pages.h"

#include "interpose/driver/captures.h"

namespace spillway {

bool SpillPages::place(size_t bytes, size_t device_bytes, Extent& extent, std::string& why_not) {
  const RelaxedCaptureMode relaxed;
  const SpillTier* tier = tiers_.settle(why_not);
  if (tier == nullptr) return false;
  extent = {.size = bytes, .host_bytes = tier->splits ? bytes - device_bytes : bytes};
  return place_in(*tier, extent, why_not);
}

bool SpillPages::place_evictable(size_t bytes, Extent& extent) {
  const RelaxedCaptureMode relaxed;
  const SpillTier* tier = tiers_.evictable();
  std::string why_not;
  extent = {.size = bytes};
  return tier != nullptr && place_in(*tier, extent, why_not);
}

bool SpillPages::place_in(const SpillTier& tier, Extent& extent, std::string& why_not) {
  if (!budget_.reserve(extent.host_bytes, why_not)) return false;

  std::shared_lock alive(context_lifetimes);
  extent.lifetime = context_.lifetime();
  const CUresult result = tier.place(tiers_.device(), extent);
  if (result == CUDA_SUCCESS) prefetch_device_part(extent);
  alive.unlock();
  if (result != CUDA_SUCCESS) {
    budget_.cancel(extent.host_bytes);
    why_not = std::string("allocating ") + tier.name + " memory gave " + error_name(result);
    return false;
  }
  try {
    budget_.placed(extent, &tier == &pinned_tier);
  } catch (...) {
    budget_.cancel(extent.host_bytes);
    remove(extent);
    throw;
  }
  return true;
}

/// If this fails, the part still moves to the device, a fault at a time as kernels touch it.
void SpillPages::prefetch_device_part(const Extent& extent) noexcept {
  CUstream stream = nullptr;
  if (extent.device_bytes() == 0 || stream_.find(stream) != CUDA_SUCCESS) return;
  driver().cuMemPrefetchAsync(extent.base, extent.device_bytes(), tiers_.device(), stream);
}

bool SpillPages::finish_prefetches() noexcept {
  const std::shared_lock alive(context_lifetimes);
  const RelaxedCaptureMode relaxed;
  return stream_.exists() && stream_.wait() == CUDA_SUCCESS;
}

void SpillPages::remove(const Extent& extent) noexcept {
  const std::shared_lock alive(context_lifetimes);
  {
    const std::lock_guard locked(moving_);
    budget_.removed(extent);
  }
  const SpillTier& tier = tier_of(extent);
  if (!context_.still_owns(extent)) {
    if (tier.outlives_context) tier.unmap(extent);
    return;
  }
  const RelaxedCaptureMode relaxed;
  stream_.wait();  // It may still be moving.
  if (tier.outlives_context) {
    tier.unmap(extent);
  } else {
    in_context(context_.context(), [&] { return tier.unmap(extent); });
  }
}

bool SpillPages::can_move() const noexcept {
  const SpillTier* tier = tiers_.expected();
  return tier != nullptr && tier->splits;
}

bool SpillPages::move(const Extent& extent, size_t host_bytes) noexcept try {
  const std::shared_lock alive(context_lifetimes);
  const std::lock_guard locked(moving_);
  if (!context_.still_owns(extent) || !budget_.holds(extent)) return false;
  const size_t leaving = left_after(host_bytes, extent.host_bytes);
  if (std::string why_not; leaving > 0 && !budget_.reserve(leaving, why_not)) return false;

  const RelaxedCaptureMode relaxed;
  const CUresult result = in_context(context_.context(), [&] {
    CUstream stream = nullptr;
    if (const CUresult found = insist([&] { return stream_.find(stream); })) return found;
    return move_border(tiers_.device(), extent, host_bytes, stream);
  });
  if (result == CUDA_SUCCESS) budget_.moved(extent, host_bytes);
  budget_.cancel(leaving);
  if (result != CUDA_SUCCESS) {
    log(LogLevel::debug, "device %d: moving spilled memory gave error %d", tiers_.device(), result);
  } else if (leaving > 0) {
    stream_.wait();
  }
  return result == CUDA_SUCCESS;
} catch (const std::exception&) {
  return false;
}

}  // namespace spillway
