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
    remove(extent);
    throw;
  }
  return true;
}

void SpillPages::remove(const Extent& extent) noexcept {
  budget_.removed(extent);
  const SpillTier& tier = *tiers_.expected();
  if (tier.outlives_context) {
    tier.unmap(extent);
    return;
  }
  const std::shared_lock alive(context_lifetimes);
  if (!context_.still_owns(extent)) return;
  const RelaxedCaptureMode relaxed;
  in_context(context_.context(), [&] { return tier.unmap(extent); });
}

}  // namespace spillway
