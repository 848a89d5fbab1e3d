#include "pools/policy/grower.h"

namespace spillway {

Status Grower::grow(Heap& heap, Route route, size_t request, std::optional<size_t> headroom,
                    GrowthPlan& plan, const AllocOptions& options) {
  Pool& pool = *route.pool;
  const bool is_movable = pool.backend.traits.movable;
  if (is_movable) route.size = round_up(route.size, sizing::granule);
  const size_t most = round_up(route.size, sizing::granule) + pool.backend.traits.most_extra;
  for (;;) {
    budget_.wait_for_turn(most, headroom.value_or(0));
    plan = pool.plan(request, route.size, arena_.pressure);
    plan.call = options.call;
    plan.site = options.site;
    if (plan.addresses_needed == 0) break;
    // A range is twice the device's size, so this rejects a request that is larger than the device.
    if (request >= plan.addresses_needed / 2) return Status::out_of_memory;
    const Status status = reserve_addresses(heap, pool, plan.addresses_needed);
    if (status != Status::ok) return status;
  }
  if (plan.extents.empty()) return Status::ok;  // Idle segments already cover the planned block.

  if (pool.backend.traits.has_own_cache) {
    const size_t room = budget_.room(headroom.value_or(0));
    if (plan.bytes() > budget_.backend_cache.spare() + room) return Status::out_of_memory;
    plan.most_held = budget_.backend_cache.held() + room;
  } else if (is_movable) {
    // The driver never refuses movable memory, so the budget has to.
    if (plan.bytes() > budget_.room(headroom.value_or(0))) return Status::out_of_memory;
    plan.granules = std::make_shared<GranuleMap>(plan.bytes(), 0);
  } else if (headroom && !admits(heap, sizing::footprint(plan.bytes()), *headroom)) {
    return Status::out_of_memory;
  }
  return acquire(heap, pool, plan, most);
}

Status Grower::acquire(Heap& heap, Pool& pool, GrowthPlan& plan, size_t reserved) {
  auto reservation = budget_.reserve(reserved);
  bool acquired = false;
  std::span<const Extent> not_added = plan.extents;
  // After a failure or an exception, give back the extents that haven't reached the heap.
  const ScopeExit undo([&]() ARENA_LOCKED {
    for (const Extent& extent : not_added) {
      if (acquired) arena_.unlocked([&] { pool.backend.release(extent); });
      pool.unclaim(extent);
    }
    if (!not_added.empty()) budget_.follow_backend_cache(heap);
  });
  for (const Extent& extent : plan.extents) pool.claim(extent);
  const Status status = arena_.unlocked([&] { return pool.backend.acquire(plan); });
  acquired = status == Status::ok;
  if (!acquired) return status;
  // The context may have been destroyed while the lock was released.
  if (!heap.backends.context.still_owns(plan.extents.front())) return Status::out_of_memory;

  while (!not_added.empty()) {
    arena_.store.prepare();
    arena_.segments.prepare();
    Segment& segment = heap.add(pool, not_added.front(), plan);
    not_added = not_added.subspan(1);
    arena_.segments.insert(segment);
    reservation.commit(segment);
    residency_.track(segment, plan.site);
  }
  if (plan.block == 0) plan.block = plan.extents.front().base;
  return Status::ok;
}

Status Grower::reserve_addresses(Heap& heap, Pool& pool, size_t bytes) {
  Extent range;
  const Status status =
      arena_.unlocked([&] { return pool.backend.reserve_addresses(bytes, range); });
  if (status == Status::ok && heap.backends.context.still_owns(range)) pool.add_addresses(range);
  return status;
}

/// Whether the budget allows a new segment of `bytes`. A segment that is smaller than a granule
/// takes no free memory if the driver can pack it into a gap between other small segments.
bool Grower::admits(Heap& heap, size_t bytes, size_t headroom) {
  return budget_.admits(bytes, round_up(bytes, sizing::granule), headroom) ||
         (bytes < sizing::granule && budget_.admits(bytes, 0, headroom) &&
          heap.packed.has_gap_for(bytes));
}

}  // namespace spillway
