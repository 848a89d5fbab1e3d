// The ways in which a request gets device memory: a page, a draw from a reservoir, or granules.
#include "pools/ladder.h"

namespace spillway {

bool Allocator::Ladder::add_planned(Headroom headroom) {
  if (plan_.kind == PoolKind::async) return draw(headroom);
  if (plan_.kind == PoolKind::mapped) return add_granules(plan_.size, headroom);
  return add_page(plan_, plan_.size, headroom);
}

/// The driver takes a whole granule for a small request too, so a small page shrinks last. A plain
/// page may fit where async or mapped memory doesn't, and beats a spill.
bool Allocator::Ladder::add_shrunken_page(Headroom headroom) {
  if (plan_.kind == PoolKind::async || plan_.kind == PoolKind::mapped) {
    return (plan_.kind == PoolKind::async ? draw(headroom) : add_granules(0, headroom)) ||
           add_page(PagePlan::uncached(bytes_), bytes_, headroom);
  }
  const size_t granules = std::min(plan_.size, round_up(bytes_, sizing::granule));
  return add_page(plan_, granules, headroom) ||
         (plan_.least_size < granules && add_page(plan_, plan_.least_size, headroom));
}

bool Allocator::Ladder::add_page(const PagePlan& plan, size_t size, Headroom headroom) {
  {
    const std::lock_guard locked(owner_.lock_);
    const size_t bytes = sizing::footprint(size);
    const auto admits = [&](size_t cost) {
      return owner_.ledger_.admits(bytes, cost, bytes_of(headroom));
    };
    const bool is_admitted =
        admits(round_up(bytes, sizing::granule)) ||
        (admits(0) && bytes < sizing::granule && heap_.packed_pages().has_gap_for(bytes));
    if (!is_admitted) return false;
  }
  return acquire_page(plan, size);
}

bool Allocator::Ladder::acquire_page(const PagePlan& plan, size_t size) {
  Extent extent;
  const Status status = heap_.page_source().acquire(size, extent);
  return status == Status::ok ? adopt(extent, plan) : failed(status);
}

bool Allocator::Ladder::draw(Headroom headroom) {
  Extent extent;
  const Status status = draw_extent(plan_.size, headroom, extent);
  return status == Status::ok ? adopt(extent, plan_) : failed(status);
}

Status Allocator::Ladder::draw_extent(size_t size, Headroom headroom, Extent& extent) {
  std::unique_lock locked(owner_.lock_);
  const size_t room = owner_.ledger_.room(bytes_of(headroom));
  if (size > owner_.reservoir_.spare + room) return Status::out_of_memory;
  const size_t most_held = owner_.reservoir_.drawn + owner_.reservoir_.spare + room;
  locked.unlock();
  const Status status = heap_.reservoir()->draw(size, most_held, extent);
  if (status != Status::ok) {
    locked.lock();
    owner_.follow_reservoir(heap_);
  }
  return status;
}

/// Other threads may take or return the idle granules of a place while the rest are being mapped.
bool Allocator::Ladder::add_granules(size_t ahead, Headroom headroom) {
  while (true) {
    Address start = 0;
    const Status status = map_for(bytes_, ahead, headroom, start);
    if (status != Status::ok) return failed(status);
    if (serve([&] { return heap_.take_at(start, bytes_); })) return true;
  }
}

Status Allocator::Ladder::map_for(size_t request, size_t ahead, Headroom headroom, Address& start) {
  MappedPool& pool = heap_.mapped_pool(request);
  std::unique_lock locked(owner_.lock_);
  if (request > owner_.ledger_.total()) return Status::out_of_memory;
  std::optional<Placement> placement;
  while (!(placement = pool.place(request, ahead, owner_.pressure()))) {
    const size_t size = sizing::range_size(owner_.ledger_.total());
    locked.unlock();
    Extent range;
    if (const Status status = heap_.granule_source().reserve(size, range); status != Status::ok) {
      return status;
    }
    locked.lock();
    if (heap_.page_source().still_owns(range)) pool.add_range(range);
  }
  start = placement->start;
  if (placement->granules.empty()) return Status::ok;
  if (!owner_.ledger_.admits(placement->bytes, placement->bytes, bytes_of(headroom)))
    return Status::out_of_memory;
  locked.unlock();
  const Status status = heap_.granule_source().map(placement->granules);
  return status == Status::ok ? adopt_granules(pool, placement->granules) : status;
}

Status Allocator::Ladder::adopt_granules(MappedPool& pool, std::span<const Extent> granules) {
  try {
    const std::lock_guard locked(owner_.lock_);
    if (!heap_.page_source().still_owns(granules.front())) return Status::out_of_memory;
    for (; !granules.empty(); granules = granules.subspan(1)) {
      owner_.enter(heap_.add_granule(pool, granules.front()));
    }
    return Status::ok;
  } catch (...) {
    for (const Extent& granule : granules) heap_.return_to_source(PoolKind::mapped, granule);
    throw;
  }
}

Status Allocator::Ladder::prime(size_t size) {
  Extent extent;
  const bool mapped = owner_.options_.pooling == Pooling::mapped;
  const Status status = mapped ? map_for(size, 0, Headroom::kept, extent.base)
                               : draw_extent(size, Headroom::kept, extent);
  if (status != Status::ok) return status;
  if (!mapped) heap_.return_to_source(PoolKind::async, extent);
  const std::lock_guard locked(owner_.lock_);
  owner_.follow_reservoir(heap_);
  owner_.kept_ = size;
  return status;
}

bool Allocator::Ladder::adopt(const Extent& extent, const PagePlan& plan) {
  try {
    const bool served = serve([&]() -> Block* {
      if (!heap_.page_source().still_owns(extent)) return nullptr;
      Block& block = heap_.adopt(extent, plan, bytes_);
      owner_.enter(*block.page);
      if (extent.host_bytes > 0 && terms_.refusal == Refusal::done) {
        owner_.spilled_after_refusal_ =
            std::max(owner_.spilled_after_refusal_.value_or(0), owner_.ledger_.spilled().now);
      }
      return &block;
    });
    if (!served) heap_.return_to_source(plan.kind, extent);
    return served;
  } catch (...) {
    heap_.return_to_source(plan.kind, extent);
    throw;
  }
}

}  // namespace spillway
