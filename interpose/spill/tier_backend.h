// The spill backend of one context. It allocates segments from the device's spill tier within the
// host's budget, and moves their granules between the host and the device.
#pragma once

#include "interpose/backends/cuda_context.h"
#include "interpose/spill/host_budget.h"
#include "interpose/spill/managed_pool.h"
#include "interpose/spill/managed_segments.h"
#include "interpose/spill/tier_choice.h"

namespace spillway {

class TierBackend final : public SpillBackend {
 public:
  /// Pass `pool` for the backend of stand-ins, the blocks that Spillway serves in place of a
  /// stream-ordered pool's. Their segments outlive the context where the tier allows that.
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
  void renew(const Extent& extent, GranuleMap::Run run) noexcept override;
  std::unique_ptr<Fence> fence_moves() noexcept override;

 private:
  /// Whether Spillway's own stream for prefetches exists in this context, or can be created.
  bool find_stream() noexcept;

  /// Allocates a new extent, advises it and populates it. Sets its base, which is 0 after a
  /// failure.
  CUresult place(const SpillTier& tier, Extent& extent, size_t host_bytes, bool has_stream);

  CUresult map(const SpillTier& tier, Extent& extent, bool has_stream);
  void unmap(const Extent& extent) noexcept;

  /// Prefetches a new extent's device part to the device. For managed memory it also prefetches the
  /// host part to the host, and waits for both.
  CUresult populate(const Extent& extent, Split split) noexcept;

  /// Queues the prefetch of one move. The caller must hold `context_lifetimes`.
  CUresult prefetch_run(const Transfer& transfer) noexcept;

  CudaContext& context_;
  TierChoice& tiers_;
  ManagedSegments& managed_;
  HostBudget& budget_;
  EventCaches& events_;
  ManagedPool* pool_;
  Mutex moving_;  ///< Keeps an extent from starting to move once its release has begun.
};

}  // namespace spillway
