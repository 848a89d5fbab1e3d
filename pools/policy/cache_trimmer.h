// Trims the cache of a backend that keeps one, by much the same rules as idle segments are
// released. For any other backend, each call here does nothing.
#pragma once

#include "pools/residency/budget.h"

namespace spillway {

class CacheTrimmer {
 public:
  CacheTrimmer(Arena& arena, Budget& budget) : arena_(arena), budget_(budget) {}

  /// Has the cache give `wanted` bytes back to the driver, and returns how many it gave. It may
  /// wait for the GPU.
  size_t trim(Heap& heap, size_t wanted) ARENA_LOCKED {
    BackendCache* cache = heap.backend_cache;
    if (cache == nullptr || wanted == 0) return 0;
    const size_t before = cache->held();
    // The driver may stop on either side of the target, and releases only whole granules.
    const size_t target = round_down(saturating_sub(before, wanted), sizing::granule);
    budget_.begin_release(nullptr);
    arena_.unlocked([&] { cache->trim_to(target); });
    budget_.end_release(nullptr);
    budget_.follow_backend_cache(heap);
    budget_.backend_cache.trimmed(saturating_sub(cache->held(), target));
    return saturating_sub(before, cache->held());
  }

  /// The same, but only if there is no work to wait for.
  void trim_if_idle(Heap& heap, size_t wanted) ARENA_LOCKED {
    BackendCache* cache = heap.backend_cache;
    if (cache != nullptr && wanted > 0 && arena_.unlocked([&] { return cache->is_idle(); })) {
      trim(heap, wanted);
    }
  }

  /// For each sweep. Returns how many bytes of the cache have long been unused.
  size_t age(Heap& heap) ARENA_LOCKED {
    if (heap.backend_cache == nullptr) return 0;
    arena_.unlocked([&] { heap.backend_cache->refresh(); });
    budget_.follow_backend_cache(heap);
    return budget_.backend_cache.age(arena_.occupancy.sweeps);
  }

 private:
  Arena& arena_;
  Budget& budget_;
};

}  // namespace spillway
