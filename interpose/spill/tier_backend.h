// One context's spilled segments: from its device's tier, within the host's budget.
#pragma once

#include "interpose/backends/cuda_context.h"
#include "interpose/spill/host_budget.h"
#include "interpose/spill/tier_choice.h"
#include "interpose/sync/own_stream.h"

namespace spillway {

class TierBackend final : public SpillBackend {
 public:
  TierBackend(const CudaContext& context, TierChoice& tiers, HostBudget& budget)
      : context_(context), tiers_(tiers), budget_(budget) {}

  bool may_spill() const noexcept override { return tiers_.expected() != nullptr; }
  Status acquire(GrowthPlan& plan) override;
  void release(const Extent& extent) noexcept override;
  bool finish_prefetches() noexcept override;
  bool can_move() const noexcept override;
  bool move(const Extent& extent, size_t host_bytes) noexcept override;
  bool move_part(const Extent& extent, size_t offset, size_t bytes, bool to_host) noexcept override;

  void end() noexcept { stream_.end(); }

 private:
  /// `start(stream)` advises and queues a move, after which `host_bytes` of it are on the host.
  bool migrate(const Extent& extent, size_t host_bytes, bool is_in_order, auto start) noexcept;
  void prefetch_device_part(const Extent& extent) noexcept;

  const CudaContext& context_;
  TierChoice& tiers_;
  HostBudget& budget_;
  OwnStream stream_;
  Mutex moving_;  ///< So that no extent starts to move once its release has begun.
};

}  // namespace spillway
