// One context's spilled segments: from its device's tier, within the host's budget.
#pragma once

#include "interpose/backends/cuda_context.h"
#include "interpose/spill/host_budget.h"
#include "interpose/spill/managed_pool.h"
#include "interpose/spill/managed_segments.h"
#include "interpose/spill/tier_choice.h"

namespace spillway {

class TierBackend final : public SpillBackend {
 public:
  /// With `pool`, the segments are for stand-ins, and outlive the context where the tier allows.
  TierBackend(CudaContext& context, TierChoice& tiers, ManagedSegments& managed, HostBudget& budget,
              EventCaches& events, ManagedPool* pool = nullptr)
      : context_(context),
        tiers_(tiers),
        managed_(managed),
        budget_(budget),
        events_(events),
        pool_(pool) {}

  bool may_spill() const noexcept override { return tiers_.expected() != nullptr; }
  Status acquire(GrowthPlan& plan) override;
  void release(const Extent& extent) noexcept override;
  bool finish_prefetches() noexcept override;
  size_t leftover_bytes() const noexcept override { return managed_.leftover_bytes(); }
  bool can_move() const noexcept override;
  bool start_move(const Transfer& transfer) noexcept override;
  std::unique_ptr<Fence> fence_moves() noexcept override;

 private:
  /// Whether the context has a stream for prefetches, or can make one.
  bool find_stream() noexcept;

  /// Maps a new extent, and sets its base. After a failure that is 0.
  CUresult place(const SpillTier& tier, Extent& extent, size_t host_bytes, bool has_stream);

  CUresult map(const SpillTier& tier, Extent& extent, bool has_stream);
  void unmap(const Extent& extent) noexcept;

  /// Brings the parts of a new extent to where they belong.
  CUresult populate(const Extent& extent, Split split) noexcept;

  /// Needs `context_lifetimes`.
  CUresult prefetch_run(const Transfer& transfer) noexcept;

  CudaContext& context_;
  TierChoice& tiers_;
  ManagedSegments& managed_;
  HostBudget& budget_;
  EventCaches& events_;
  ManagedPool* pool_;
  Mutex moving_;  ///< So that no extent starts to move once its release has begun.
};

}  // namespace spillway
