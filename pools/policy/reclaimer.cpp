#include "pools/policy/reclaimer.h"

namespace spillway {

void Reclaimer::release_surplus(Heap& heap) {
  Heap::Segments leaving;
  while (Segment* segment = surplus(heap, {})) remove(*segment, leaving);
  release(leaving);
  trimmer_.trim(heap, backend_cache_surplus(heap));
  if (residency_.may_promote(heap)) residency_.promote();
}

void Reclaimer::release_surplus_if_idle(Heap& heap, Growth growth, ShouldContinue should_continue) {
  while (should_continue() && surplus(heap, growth) != nullptr) {
    const std::uint64_t lifetime = heap.lifetime;
    if (!arena_.unlocked([&] { return heap.backends.context.is_idle(lifetime); })) return;
    Segment* segment = surplus(heap, growth);
    if (segment == nullptr || heap.lifetime != lifetime) return;
    Heap::Segments leaving;
    remove(*segment, leaving);
    release(leaving);
  }
}

size_t Reclaimer::release_idle(size_t wanted) {
  if (wanted > 0) least_kept = 0;
  Heap::Segments leaving;
  size_t bytes = 0;
  for (const bool reserved : {false, true}) {
    for (Heap& heap : arena_.heaps) {
      Heap::Segments& idle = reserved ? heap.idle_reserved : heap.idle;
      while (!idle.empty() && (bytes < wanted || !idle.front().cached)) {
        bytes += idle.front().device_bytes();
        remove(idle.front(), leaving);
      }
    }
  }
  release(leaving);
  for (Heap& heap : arena_.heaps) bytes += trimmer_.trim(heap, saturating_sub(wanted, bytes));
  return bytes;
}

void Reclaimer::release_idle_on_host() {
  Heap::Segments leaving;
  for (Heap& heap : arena_.heaps) {
    while (!heap.idle_on_host.empty()) remove(heap.idle_on_host.front(), leaving);
  }
  release(leaving);
}

void Reclaimer::release_each(const Heap::Segments& leaving, auto release_one) {
  for (const Segment& segment : leaving) {
    arena_.unlocked([&] { release_one(segment.pool->backend, segment.extent); });
    segment.pool->unclaim(segment.extent);
    budget_.end_release(&segment);
  }
}

bool Reclaimer::is_gpu_idle() {
  for (Heap& heap : arena_.heaps) {
    if (heap.idle.empty() && heap.idle_reserved.empty()) continue;
    const std::uint64_t lifetime = heap.lifetime;
    if (!arena_.unlocked([&] { return heap.backends.context.is_idle(lifetime); })) return false;
  }
  return true;
}

/// Movable segments are skipped, because managed memory can be freed only by a call that waits.
void Reclaimer::release_idle_at_once() {
  least_kept = 0;
  Heap::Segments leaving;
  for (Heap& heap : arena_.heaps) {
    for (Heap::Segments* idle : {&heap.idle, &heap.idle_reserved}) {
      for (auto next = idle->begin(); next != idle->end();) {
        Segment& segment = *next++;
        if (!segment.pool->backend.traits.movable) remove(segment, leaving);
      }
    }
  }
  release_each(leaving, [](Backend& from, const Extent& extent) { from.release_at_once(extent); });
  for (Heap& heap : arena_.heaps) trimmer_.trim(heap, budget_.backend_cache.idle());
}

void Reclaimer::drop(Heap& heap) {
  Heap::Segments leaving;
  bool has_survivors = false;
  for (Address from = 0; Segment* segment = arena_.segments.first_from(from);) {
    from = segment->extent.end();
    if (segment->heap != &heap) continue;
    if (segment->extent.outlives_context && segment->blocks_in_use > 0) {
      has_survivors = true;
      continue;
    }
    // Free neighbours merge, so the first block in use is the segment's first or second block.
    while (segment->blocks_in_use > 0) {
      Block* block = segment->first;
      if (block->state == Block::State::free) block = block->above;
      if (arena_.take_back({&heap, block->address, heap.lifetime}) != nullptr) {
        arena_.stats.leaked(block->site, block->requested());
      }
      heap.release(*block);
    }
    remove(*segment, leaving);
  }
  for (Pool* pool : heap.pools.routed()) pool->forget_addresses();
  // Keep the old lifetime if any blocks survive. Other threads may have begun to free those blocks,
  // and under a new lifetime their frees would be dropped.
  if (!has_survivors) heap.lifetime = heap.backends.context.lifetime();
  budget_.follow_backend_cache(heap);
  if (initial_heap == &heap) {
    initial_heap = nullptr;
    least_kept = 0;
  }
  release(leaving);
}

void Reclaimer::remove(Segment& segment, Heap::Segments& leaving) noexcept {
  budget_.begin_release(&segment);
  residency_.forget(segment);
  arena_.segments.erase(segment);
  segment.heap->remove(segment, leaving);
}

void Reclaimer::release(const Heap::Segments& leaving, Fence* behind) {
  release_each(leaving, [behind](Backend& from, const Extent& extent) {
    if (behind == nullptr || !behind->release_behind(extent)) from.release(extent);
  });
}

void Reclaimer::sweep_backend_cache(Heap& heap) {
  const size_t unused = beyond_least_kept(trimmer_.age(heap));
  trimmer_.trim_if_idle(
      heap, std::max(backend_cache_surplus(heap), options_.release_threshold ? 0 : unused));
}

void Reclaimer::trim_backend_cache_for_quote(Heap& heap) {
  const BackendCacheUsage& pool = budget_.backend_cache;
  if (pool.held() > pool.spare()) trimmer_.trim_if_idle(heap, beyond_least_kept(pool.spare()));
}

bool Reclaimer::has_program_paused() noexcept {
  const bool same =
      std::exchange(allocations_at_last_look_, arena_.allocations) == arena_.allocations;
  looks_without_a_request_ = same ? looks_without_a_request_ + 1 : 0;
  return looks_without_a_request_ >= 2 && !options_.release_threshold;
}

void Reclaimer::release_unused_cache(ShouldContinue should_continue) {
  if (budget_.idle() > arena_.occupancy.busy.now) {
    allocations_when_unused_ = allocations_at_last_look_;
  }
  if (allocations_when_unused_ != arena_.allocations) return;
  for (Heap& heap : arena_.heaps) {
    release_surplus_if_idle(heap, {}, should_continue);
    if (should_continue())
      trimmer_.trim_if_idle(heap, beyond_least_kept(budget_.backend_cache.idle()));
  }
}

/// Returns an idle segment to release while something has spilled: a spare segment on the host, or
/// a device segment whose room is wanted for spilled memory. While the device stays full, one idle
/// segment is kept on the host, or each small temporary would need a new one.
Segment* Reclaimer::surplus_while_spilled(Heap& heap) const noexcept {
  const bool is_full = budget_.room(budget_.headroom(), budget_.idle()) < sizing::granule;
  if (heap.idle_on_host.size() > (is_full ? 1 : 0)) return &heap.idle_on_host.front();
  Heap::Segments& idle = heap.idle.empty() ? heap.idle_reserved : heap.idle;
  return !idle.empty() && residency_.room_wanted(heap) > 0 ? &idle.front() : nullptr;
}

/// Returns how many bytes to trim from the backend's own cache. If SPILLWAY_RELEASE_THRESHOLD is a
/// size, the driver has been given it and enforces it by itself.
size_t Reclaimer::backend_cache_surplus(const Heap& heap) const noexcept {
  const Occupancy& use = arena_.occupancy;
  const size_t held = use.busy.now + use.idle + budget_.backend_cache.spare();
  const size_t allowed = options_.release_threshold ? held : std::max(cache_budget(), least_kept);
  const size_t wanted = std::max(saturating_sub(held, allowed), residency_.room_wanted(heap));
  return budget_.backend_cache.is_worth_trimming(wanted) ? wanted : 0;
}

/// Returns how much of `spare` can be trimmed without taking the backend's cache below
/// `least_kept`.
size_t Reclaimer::beyond_least_kept(size_t spare) const noexcept {
  return std::min(spare, saturating_sub(budget_.backend_cache.held(), least_kept));
}

}  // namespace spillway
