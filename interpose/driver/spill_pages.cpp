#include "interpose/driver/spill_pages.h"

#include "interpose/driver/captures.h"

namespace spillway {

bool SpillPages::place(size_t bytes, size_t device_bytes, Extent& extent, std::string& why_not) {
  const RelaxedCaptureMode relaxed;
  const SpillTier* tier = tiers_.settle(why_not);
  if (tier == nullptr) return false;
  extent = {.size = bytes, .host_bytes = tier->splits ? bytes - device_bytes : bytes};
  if (!budget_.reserve(extent.host_bytes, why_not)) return false;

  std::shared_lock alive(context_lifetimes);
  extent.lifetime = context_.lifetime();
  const CUresult result = tier->place(tiers_.device(), extent);
  alive.unlock();
  if (result != CUDA_SUCCESS) {
    budget_.cancel(extent.host_bytes);
    why_not = std::string("allocating ") + tier->name + " memory gave " + error_name(result);
    return false;
  }
  try {
    budget_.placed(extent);
  } catch (...) {
    budget_.cancel(extent.host_bytes);
    remove(extent);
    throw;
  }
  return true;
}

void SpillPages::remove(const Extent& extent) noexcept {
  const std::shared_lock alive(context_lifetimes);
  {
    const std::lock_guard locked(moving_);
    budget_.removed(extent);
  }
  const SpillTier& tier = *tiers_.expected();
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
