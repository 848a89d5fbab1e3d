#include "interpose/spill/tier_choice.h"

#include <algorithm>

#include "interpose/spill/tier_probe.h"

namespace spillway {
namespace {

void append_obstacle(std::string& obstacles, const SpillTier& tier, const std::string& obstacle) {
  obstacles += (obstacles.empty() ? "" : "; ") + (tier.name + (": " + obstacle));
}

/// Whether a probe failed only because memory was short or a stream capture was running. That says
/// nothing about the tier, so the next spill probes it again.
bool may_be_temporary(CUresult result) {
  return result == CUDA_ERROR_OUT_OF_MEMORY ||
         (result >= CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED && result <= CUDA_ERROR_CAPTURED_EVENT);
}

}  // namespace

std::array<SpillChoice, 3> tiers_in_order(CUdevice device) {
  using enum SpillChoice;
  return shares_page_tables(device) ? std::array{sam, managed, pinned}
                                    : std::array{managed, sam, pinned};
}

const char* obstacle_to_spilling(CUdevice device, SpillChoice choice) {
  if (choice == SpillChoice::off) return "SPILLWAY_SPILL is off";
  const bool is_integrated = device_attribute(device, CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0;
  return is_integrated ? "an integrated GPU already uses host memory, so it has nowhere to spill to"
                       : nullptr;
}

TierChoice::TierChoice(CUdevice device, SpillChoice choice, bool has_limit)
    : device_(device), has_limit_(has_limit) {
  if (const char* obstacle = obstacle_to_spilling(device, choice)) {
    obstacles_ = obstacle;
    return;
  }
  for (const SpillChoice name : tiers_in_order(device)) {
    const SpillTier* tier = &tier_named(name);
    if (choice != name && choice != SpillChoice::automatic) continue;
    if (const char* obstacle = tier->obstacle(device, choice == name)) {
      append_obstacle(obstacles_, *tier, obstacle);
    } else {
      untried_.push_back(tier);
    }
  }
  if (!untried_.empty()) expected_ = untried_.front();
  may_use_managed_ = std::ranges::count(untried_, &managed_tier) > 0;
}

const SpillTier* TierChoice::evictable(bool may_wait) {
  if (may_use_managed_) return &managed_tier;
  const SpillTier* tier = expected_;
  if (std::string why_not; tier != nullptr && tier->splits) tier = choose(why_not, may_wait);
  return tier != nullptr && tier->splits ? tier : nullptr;
}

const SpillTier* TierChoice::choose(std::string& why_not, bool may_wait) {
  const LockGuard locked(mutex_);
  if (untried_.empty() && expected_ != nullptr) return expected_;
  why_not = obstacles_;
  for (auto tier = untried_.begin(); tier != untried_.end();) {
    if (!may_wait && !(*tier)->outlives_context) return expected_ = *tier;
    ProbeResult probe = probe_tier(**tier, device_, may_wait, has_limit_);
    // A failure rules the tier out permanently, so confirm it with a second probe.
    if (!probe.failure.empty() && !may_be_temporary(probe.result))
      probe = probe_tier(**tier, device_, may_wait, has_limit_);
    if (probe.failure.empty()) {
      expected_ = *tier;
      untried_.clear();
      return expected_;
    }
    log(LogLevel::info, "device %d can't spill to %s memory: %s", device_, (*tier)->name,
        probe.failure.c_str());
    append_obstacle(why_not, **tier, probe.failure);
    if (may_be_temporary(probe.result)) {
      ++tier;
    } else {
      append_obstacle(obstacles_, **tier, probe.failure);
      if (*tier == &managed_tier) may_use_managed_ = false;
      tier = untried_.erase(tier);
    }
  }
  expected_ = untried_.empty() ? nullptr : untried_.front();
  return nullptr;
}

}  // namespace spillway
