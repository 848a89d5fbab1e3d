// Decides which idle segments to give back to the driver, and releases them.
//
// A release waits for the GPU, which could deadlock a kernel that is waiting for the host. So it
// happens only just after the program's own wait, when the GPU is idle, when the device is full, or
// when the program asks for it.
#pragma once

#include "pools/policy/cache_trimmer.h"
#include "pools/residency/residency.h"

namespace spillway {

class Reclaimer {
 public:
  /// The bytes that a request is about to add: its new segment, and its own size.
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

  /// Returns the idle segment that should be released next, or null if all should be kept. Every
  /// free calls this, so it must be cheap.
  Segment* surplus(Heap& heap, Growth growth) const noexcept ARENA_LOCKED {
    if (!heap.idle.empty() && is_surplus(heap.idle.front(), growth)) return &heap.idle.front();
    return budget_.spilled() == 0 ? nullptr : surplus_while_spilled(heap);
  }

  /// Releases all of a heap's surplus segments, and starts to move spilled memory into the room.
  /// Call this only just after the heap's queued work has been seen to end.
  void release_surplus(Heap& heap) ARENA_LOCKED;

  /// Releases surplus segments for as long as the heap's context is idle. It checks before each
  /// segment, because the program may queue work during a release.
  void release_surplus_if_idle(Heap& heap, Growth growth,
                               ShouldContinue should_continue) ARENA_LOCKED;

  /// Releases idle segments until `wanted` bytes of the device are freed, and also those that
  /// aren't worth caching. Returns the bytes freed. It may wait for the GPU.
  size_t release_idle(size_t wanted) ARENA_LOCKED;

  /// Releases the segments that are kept on the host for small spills.
  void release_idle_on_host() ARENA_LOCKED;

  /// Whether every context that has idle segments has no queued work.
  bool is_gpu_idle() ARENA_LOCKED;

  /// Releases the idle segments that can go without a wait for the program's work.
  void release_idle_at_once() ARENA_LOCKED;

  /// Removes the segments of a destroyed context, except busy ones whose memory outlives the
  /// context. The live blocks in the removed segments count as leaked.
  void drop(Heap& heap) ARENA_LOCKED;

  /// These release a segment, whether or not it is idle, in two steps. `remove` takes the segment
  /// out of the arena and adds it to `leaving`. `release` then gives those segments to the driver,
  /// with the lock released. With a fence, the driver is asked to free them behind it instead of
  /// waiting.
  void remove(Segment& segment, Heap::Segments& leaving) noexcept ARENA_LOCKED;
  void release(const Heap::Segments& leaving, Fence* behind = nullptr) ARENA_LOCKED;

  /// Trims what has long been spare in the backend's own cache, if the GPU is idle.
  void sweep_backend_cache(Heap& heap) ARENA_LOCKED;

  /// Trims the backend's own cache before `cuMemGetInfo` is answered, if the GPU is idle. Only a
  /// trim shows how much of the spare memory in that cache could serve a large request.
  void trim_backend_cache_for_quote(Heap& heap) ARENA_LOCKED;

  /// Call this twice a second. Returns whether no block has been allocated in the last two
  /// intervals. It is always false if SPILLWAY_RELEASE_THRESHOLD is a size.
  bool has_program_paused() noexcept ARENA_LOCKED;

  /// Call this during such a pause. If more memory is idle than busy, the program has freed most of
  /// what it held, and the whole cache is released.
  void release_unused_cache(ShouldContinue should_continue) ARENA_LOCKED;

  /// The heap that has tried to reserve SPILLWAY_INITIAL_POOL_SIZE. Only one heap of a device does.
  const Heap* initial_heap ARENA_GUARDED = nullptr;

  /// The size that was reserved, unless it went to a `PoolTraits::reserved` pool. The pools keep
  /// this much memory until the device is full.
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

  /// Returns how much the pools may hold, busy and idle together, once `request` more bytes are
  /// live.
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

  /// The value of `Arena::allocations` when the cache was found to be unused. Idle segments count
  /// as surplus until the next allocation.
  std::uint64_t allocations_when_unused_ ARENA_GUARDED = 0;
};

}  // namespace spillway
