// One context's spilled pages: from its device's tier, within the host's budget.
#pragma once

#include "interpose/driver/device_pages.h"
#include "interpose/driver/own_stream.h"
#include "interpose/driver/tier_choice.h"
#include "interpose/host/budget.h"

namespace spillway {

class SpillPages final : public SpillSource {
 public:
  SpillPages(const DevicePages& context, TierChoice& tiers, HostBudget& budget)
      : context_(context), tiers_(tiers), budget_(budget) {}

  bool may_spill() const noexcept override { return tiers_.expected() != nullptr; }
  bool place(size_t bytes, size_t device_bytes, Extent& extent, std::string& why_not) override;
  bool place_evictable(size_t bytes, Extent& extent) override;
  bool finish_prefetches() noexcept override;
  void remove(const Extent& extent) noexcept override;
  bool can_move() const noexcept override;
  bool move(const Extent& extent, size_t host_bytes) noexcept override;

  void end() noexcept { stream_.end(); }

 private:
  bool place_in(const SpillTier& tier, Extent& extent, std::string& why_not);
  void prefetch_device_part(const Extent& extent) noexcept;

  const DevicePages& context_;
  TierChoice& tiers_;
  HostBudget& budget_;
  OwnStream stream_;
  std::mutex moving_;  ///< So that no extent starts to move once its removal has begun.
};

}  // namespace spillway
