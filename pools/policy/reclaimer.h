// Releases idle segments to the driver. That waits for the GPU, which could deadlock work that is
// waiting for the host. So it happens only just after the program's own wait, when the GPU is idle,
// when the device is full, or when the program asks.
#pragma once

#include "pools/policy/cache_trimmer.h"
#include "pools/residency/residency.h"

namespace spillway {

class Reclaimer {
 public:
  /// What a request is about to add.
  struct Growth {
    size_t segment = 0;
    size_t request = 0;
  };

  Reclaimer(Arena& arena, Budget& budget, Residency& residency, const AllocatorOptions& options)
      : arena_(arena),
        budget_(budget),
        residency_(residency),
        options_(options),
        trimmer_(arena, budget) {}

  /// The idle segment that should be released next, if any should. Every free asks this.
  Segment* surplus(Heap& heap, Growth growth) const noexcept ARENA_LOCKED {
    if (!heap.idle.empty() && is_surplus(heap.idle.front(), growth)) return &heap.idle.front();
    return budget_.spilled() == 0 ? nullptr : surplus_while_spilled(heap);
  }

  /// For just after the heap's work has been seen to end. It also promotes into the room it makes.
  void release_surplus(Heap& heap) ARENA_LOCKED;

  /// For any other time. One segment at a time, as work may be queued during each release.
  void release_surplus_if_idle(Heap& heap, Growth growth,
                               ShouldContinue should_continue) ARENA_LOCKED;

  /// Stops once `wanted` bytes have gone and the rest is worth caching. Returns how many have.
  size_t release_idle(size_t wanted) ARENA_LOCKED;

  /// Releases the segments that are kept on the host for small spills.
  void release_idle_on_host() ARENA_LOCKED;

  /// Releases the idle segments that can go without a wait for the program's work.
  void release_idle_at_once() ARENA_LOCKED;

  /// For a context that has been destroyed. The live blocks that ended with it count as leaked.
  void drop(Heap& heap) ARENA_LOCKED;

  /// These two release a segment whatever its state. With a fence, the driver is asked not to wait.
  void remove(Segment& segment, Heap::Segments& leaving) noexcept ARENA_LOCKED;
  void release(const Heap::Segments& leaving, Fence* behind = nullptr) ARENA_LOCKED;

  /// Trims what has long been spare in the backend's own cache, if the GPU is idle.
  void sweep_backend_cache(Heap& heap) ARENA_LOCKED;

  /// Only a trim shows how much of the backend's spare memory could serve a large request.
  void trim_backend_cache_for_quote(Heap& heap) ARENA_LOCKED;

  /// For every half sweep. Whether the program has made no request since the last but one.
  bool has_program_paused() noexcept ARENA_LOCKED;

  /// For such a pause: releases the whole cache if the program has freed most of what it held.
  void release_unused_cache(ShouldContinue should_continue) ARENA_LOCKED;

  /// The heap that has had its chance of SPILLWAY_INITIAL_POOL_SIZE.
  const Heap* initial_heap ARENA_GUARDED = nullptr;

  /// That size, in a pool that isn't `reserved`. So much stays until the device is full.
  size_t least_kept ARENA_GUARDED = 0;

 private:
  void release_each(const Heap::Segments& leaving, auto release_one) ARENA_LOCKED;

  bool is_surplus(const Segment& segment, Growth growth) const noexcept ARENA_LOCKED {
    const Occupancy& use = arena_.occupancy;
    const size_t idle = use.idle - use.reserved_idle;
    const bool too_much =
        options_.release_threshold
            ? idle > *options_.release_threshold
            : use.sweeps - segment.idle_since >= sizing::sweeps_until_stale ||
                  allocations_when_unused_ == arena_.allocations ||
                  use.busy.now + idle + growth.segment > cache_budget(growth.request);
    return !segment.cached || (too_much && use.busy.now + idle > least_kept);
  }

  size_t cache_budget(size_t request = 0) const noexcept ARENA_LOCKED {
    const Occupancy& use = arena_.occupancy;
    return sizing::reserve_budget(std::max(use.live.peak, use.live.now + request), use.busy.peak);
  }

  Segment* surplus_while_spilled(Heap& heap) const noexcept ARENA_LOCKED;
  size_t backend_cache_surplus(const Heap& heap) const noexcept ARENA_LOCKED;
  size_t beyond_least_kept(size_t spare) const noexcept ARENA_LOCKED;

  Arena& arena_;
  Budget& budget_;
  Residency& residency_;
  const AllocatorOptions& options_;
  CacheTrimmer trimmer_;
  std::uint64_t allocations_at_last_look_ ARENA_GUARDED = 0;
  unsigned looks_without_a_request_ ARENA_GUARDED = 0;

  /// No idle segment is kept until the arena's count of allocations moves on from this.
  std::uint64_t allocations_when_unused_ ARENA_GUARDED = 0;
};

}  // namespace spillway
