#include "pools/heap/heap.h"

namespace spillway {

Segment& Heap::add(Pool& pool, const Extent& extent, const GrowthPlan& plan) {
  const bool evictable = plan.evictable;
  // The record starts in a list of its own, so that nothing has changed if an allocation throws.
  Segments arriving{{.extent = extent,
                     .granules = plan.granules,
                     .heap = this,
                     .pool = &pool,
                     .listed_as = evictable ? PoolKind::unpooled : pool.traits.listed_as,
                     .call = plan.call,
                     .cached = pool.traits.cached && pool.backend.traits.cacheable,
                     .evictable = evictable}};
  if (extent.size < sizing::granule && !pool.backend.traits.has_own_cache) packed.add(extent);

  Segment& segment = arriving.front();
  segment.place = arriving.begin();
  list_as_idle(segment, arriving);
  pool.add(segment);
  pool.bytes_held += extent.size;
  has_had_shared_evictable |= evictable && pool.traits.shared;
  // Raise the peaks by a one-off segment's size, until `remove` lowers them again. The segment then
  // neither pushes cached segments out nor enlarges the cache for the rest of the run.
  if (pool.traits.one_off) {
    occupancy_.busy.peak += extent.size;
    occupancy_.live.peak += extent.size;
  }
  return segment;
}

void Heap::remove(Segment& segment, Segments& leaving) noexcept {
  if (segment.blocks_in_use > 0) make_idle(segment);
  leaving.splice(leaving.end(), idle_list(segment), segment.place);
  count_idle(segment, -segment.device_bytes());
  packed.remove(segment.extent);
  segment.pool->remove(segment);
  segment.pool->bytes_held -= segment.extent.size;
  if (segment.pool->traits.one_off) {
    occupancy_.busy.lower_peak(segment.extent.size);
    occupancy_.live.lower_peak(segment.extent.size);
  }
  if (busy_.empty() && idle.empty() && idle_reserved.empty() && idle_on_host.empty()) {
    for (Pool* pool : pools.routed()) pool->largest_request = 0;
  }
}

}  // namespace spillway
