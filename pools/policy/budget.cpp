#include "pools/policy/budget.h"

namespace spillway {

static void nap() { std::this_thread::sleep_for(std::chrono::microseconds(50)); }

void Budget::wait_for_turn(size_t bytes, size_t headroom) {
  while (has_reservations() && in_reservations_ + bytes > room(headroom)) arena_.unlocked(nap);
}

void Budget::wait_for_releases() {
  while (releases_under_way_ > 0) arena_.unlocked(nap);
}

void Budget::count_segment(const Segment& segment, const Extent& before) noexcept {
  if (segment.pool->backend.traits.has_own_cache) {
    follow_driver_pool(*segment.heap, segment.extent.size);
  }
  change(segment.pool, before, segment.extent);
  follow_packing();
  if (before.size == 0) return arena_.stats.segment_added(segment);
  arena_.stats.segment_changed(segment.listed_as, before, segment.extent);
}

void Budget::begin_release(const Segment* segment) noexcept {
  ++releases_under_way_;
  if (segment != nullptr) bytes_leaving_ += segment->extent.device_bytes();
}

void Budget::end_release(const Segment* segment) noexcept {
  --releases_under_way_;
  ++releases_;
  if (segment == nullptr) return;
  bytes_leaving_ -= segment->extent.device_bytes();
  change(segment->pool, segment->extent, {});
  follow_packing();
  arena_.stats.segment_removed(*segment);
  if (segment->pool->backend.traits.has_own_cache) {
    follow_driver_pool(*segment->heap, -segment->extent.size);
  }
}

void Budget::add(const NativeBlock& block) noexcept {
  if (!block.on_device) return;
  native_ += block.bytes;
  outside_ += std::min(block.bytes, free());
  publish();
}

void Budget::remove(const NativeBlock& block) noexcept {
  if (!block.on_device) return;
  native_ -= block.bytes;
  outside_ = saturating_sub(outside_, block.bytes);
  publish();
}

Status Budget::observe(Heap& heap, std::optional<std::uint64_t> lifetime) {
  const std::uint64_t releases_before = releases_;
  const size_t finished_before = ever_reserved_ - in_reservations_;
  // Until something has spilled, a request's fate may hang on the last granule.
  const bool must_be_exact = may_use_headroom() && promised_ > 0;
  bool has_all_migrated = false;
  size_t driver_free = 0;
  const Status status = arena_.unlocked([&] {
    if (heap.backends.driver_pool != nullptr) heap.backends.driver_pool->refresh();
    has_all_migrated = must_be_exact && heap.backends.spill.finish_prefetches();
    return heap.backends.context.free_bytes(driver_free, lifetime);
  });
  follow_driver_pool(heap);
  // If a segment was released meanwhile, there is no telling whether the figure counts it.
  if (status != Status::ok || releases_under_way_ > 0 || releases_ != releases_before)
    return status;

  // The figure may or may not count promised bytes and other threads' reservations, so it only
  // brackets what others use. On a full device, what had migrated may have been evicted again.
  const size_t in_flight = ever_reserved_ - finished_before;
  const size_t unseen = has_all_migrated && driver_free >= sizing::granule ? 0 : promised_;
  const size_t used = saturating_sub(options_.device_bytes, driver_free);
  outside_ = std::clamp(outside_, saturating_sub(used, held_.now + in_flight),
                        saturating_sub(used, saturating_sub(held_.now, unseen + in_flight)));
  publish();
  return status;
}

void Budget::follow_driver_pool(const Heap& heap, size_t change_in_blocks) noexcept {
  if (heap.backends.driver_pool == nullptr) return;
  const size_t before = driver_pool.spare();
  driver_pool.update(heap.backends.driver_pool->held(), change_in_blocks);
  change(nullptr, {.size = before}, {.size = driver_pool.spare()});
  arena_.stats.driver_cache_changed(before, driver_pool.spare());
}

Status Budget::quote(Heap& heap, size_t& bytes) {
  if (const Status status = observe(heap); status != Status::ok) return status;
  size_t usable = idle();
  for (const Pool* pool : heap.pools.routed()) usable -= pool->likely_overhang(heap.idle);
  const size_t left = room(may_use_headroom() ? 0 : headroom(heap), usable);
  bytes = round_down(saturating_sub(left, in_reservations_), sizing::granule);
  arena_.start_quote();
  return Status::ok;
}

size_t Budget::headroom(const Heap& heap, Headroom kind) const noexcept {
  if (kind == Headroom::none) return 0;
  if (options_.headroom) return *options_.headroom;
  if (!heap.backends.spill.may_spill()) return 0;
  const bool spilling = kind == Headroom::normal ? spilled_.now > 0 : kind == Headroom::spilling;
  return sizing::automatic_headroom(options_.device_bytes, spilling);
}

/// With no headroom or promise to protect, the driver is the best judge of what fits.
bool Budget::admits(size_t bytes, size_t cost, size_t headroom) const noexcept {
  if (bytes > saturating_sub(options_.limit, held_.now)) return false;
  return (headroom == 0 && promised_ == 0) || cost <= saturating_sub(free(), headroom);
}

bool Budget::would_fit_unpooled(size_t request) const noexcept {
  const size_t needed = arena_.occupancy.footprints + sizing::footprint(request);
  const size_t others = saturating_sub(outside_, slack_) + options_.headroom.value_or(0);
  return needed <= options_.limit &&
         round_up(needed, sizing::granule) <= saturating_sub(options_.device_bytes, others);
}

bool Budget::may_overcommit(size_t request) const noexcept {
  const size_t most = arena_.pressure.capacity + sizing::most_overcommitted(options_.device_bytes);
  return held_.now + round_up(request, sizing::granule) <= std::min(options_.limit, most) &&
         would_fit_unpooled(request);
}

void Budget::describe(DeviceUsage& usage) const noexcept {
  usage.bytes_total = options_.device_bytes;
  usage.bytes_free = free();
  usage.bytes_native = std::min(native_, outside_);
  usage.bytes_outside = outside_ - usage.bytes_native;
  usage.bytes_reserved = held_;
  usage.bytes_spilled = spilled_;
  usage.bytes_idle = idle();
  usage.bytes_stranded += driver_pool.stranded();
  for (const Heap& heap : arena_.heaps) {
    usage.bytes_headroom = headroom(heap);
    usage.largest_free_block = std::max(usage.largest_free_block, heap.pools.largest_free_block());
  }
}

/// `pool` is null for the spare memory of the driver's pool.
void Budget::change(const Pool* pool, const Extent& before, const Extent& after) noexcept {
  held_.replace(before.device_bytes(), after.device_bytes());
  spilled_.replace(before.host_bytes, after.host_bytes);
  if (pool == nullptr || !pool->traits.set_apart) {
    held_for_sizing_.replace(before.device_bytes(), after.device_bytes());
  }
  if (pool != nullptr && pool->backend.traits.movable) {
    promised_ += after.device_bytes() - before.device_bytes();
  }
  if (spilled_.now == 0) refusal_mark.reset();
  if (refusal_mark > spilled_.now) refusal_mark = spilled_.now;
  publish();
}

void Budget::follow_packing() noexcept {
  size_t slack = 0;
  for (const Heap& heap : arena_.heaps) slack += heap.packed.slack();
  outside_ = std::min(options_.device_bytes, saturating_sub(outside_ + slack, slack_));
  slack_ = slack;
  publish();
}

void Budget::publish() noexcept {
  arena_.pressure.capacity = std::min(options_.limit, options_.device_bytes - outside_);
  arena_.pressure.held = held_for_sizing_.now;
  arena_.pressure.peak_held = held_for_sizing_.peak + held_.now - held_for_sizing_.now;
}

}  // namespace spillway
