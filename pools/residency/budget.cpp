#include "pools/residency/budget.h"

#include "pools/residency/unexplained_fall.h"

namespace spillway {

void Budget::wait_for_turn(size_t bytes, size_t headroom) {
  while (has_reservations() && in_reservations_ + bytes > room(headroom)) arena_.nap();
}

void Budget::wait_for_releases() {
  while (releases_under_way_ > 0) arena_.nap();
}

void Budget::count_segment(const Segment& segment) noexcept {
  if (segment.pool->backend.traits.has_own_cache) {
    follow_backend_cache(*segment.heap, segment.extent.size);
  }
  change(segment.pool, {}, segment.split());
  follow_packing();
  arena_.stats.segment_added(segment);
}

void Budget::segment_moved(const Segment& segment, Split before) noexcept {
  const size_t beyond_share = share_ < device_limit() ? saturating_sub(on_device(), share_) : 0;
  const size_t left = saturating_sub(before.device, segment.split().device);
  change(segment.pool, before, segment.split());
  yielded_.replace(yielded_.now,
                   std::min(yielded_.now + std::min(left, round_up(beyond_share, sizing::granule)),
                            spilled_.now));
  arena_.stats.segment_changed(segment, before, segment.split());
  if (on_promotion && segment.split().device > before.device) on_promotion();
}

void Budget::begin_release(const Segment* segment) noexcept {
  ++releases_under_way_;
  if (segment != nullptr) bytes_leaving_ += segment->device_bytes();
}

void Budget::end_release(const Segment* segment) noexcept {
  --releases_under_way_;
  ++releases_;
  if (segment == nullptr) return;
  bytes_leaving_ -= segment->device_bytes();
  change(segment->pool, segment->split(), {});
  follow_packing();
  arena_.stats.segment_removed(*segment);
  if (segment->pool->backend.traits.has_own_cache) {
    follow_backend_cache(*segment->heap, -segment->extent.size);
  }
}

/// Runs `change`, which changes `natives_`, and adjusts `outside_` by the same amount.
void Budget::change_natives(auto change) noexcept {
  const size_t before = natives_.held();
  change();
  outside_ = saturating_sub(outside_, saturating_sub(before, natives_.held()));
  outside_ += std::min(saturating_sub(natives_.held(), before), free());
  publish();
}

/// Whether the use log tracks a native block. Only stream-ordered blocks have an address here, and
/// small ones are left out.
static bool is_watched(const NativeBlock& block) {
  return block.address != 0 && block.bytes > sizing::largest_small;
}

void Budget::add(const NativeBlock& block) noexcept {
  if (uses_ != nullptr && is_watched(block)) {
    uses_->add_region(
        {block.address, block.bytes, block.trace_address, block.site, Region::Kind::plain});
  }
  spilled_natives_ += block.host_bytes;
  change_spilled(0, block.host_bytes);
  change_natives([&]() ARENA_LOCKED { natives_.add(block); });
}

void Budget::remove(const NativeBlock& block) noexcept {
  if (uses_ != nullptr && is_watched(block))
    uses_->remove_region(block.address, block.trace_address);
  spilled_natives_ -= block.host_bytes;
  change_spilled(block.host_bytes, 0);
  change_natives([&]() ARENA_LOCKED { natives_.remove(block); });
}

void Budget::follow_program_pools() {
  if (program_pools_ == nullptr || !program_pools_->in_use()) return;
  const std::uint64_t query = ++pool_queries_;
  const size_t held = arena_.unlocked([this] { return program_pools_->held(); });
  if (query < latest_pool_answer_) return;  // Another thread has a newer answer.
  latest_pool_answer_ = query;
  change_natives([&]() ARENA_LOCKED { natives_.pools_held = held; });
}

size_t Budget::trim_program_pools() {
  follow_program_pools();
  const size_t before = natives_.pools_held;
  if (natives_.spare() == 0) return 0;
  begin_release(nullptr);
  arena_.unlocked([this] { program_pools_->trim(); });
  end_release(nullptr);
  follow_program_pools();
  return saturating_sub(before, natives_.pools_held);
}

Status Budget::observe(Heap& heap, std::optional<std::uint64_t> lifetime) {
  follow_program_pools();
  const std::uint64_t releases_before = releases_;
  const size_t finished_before = ever_reserved_ - in_reservations_;
  const std::uint64_t number = last_observed_.number + 1;
  const size_t mark = demotion_mark();
  // Until something has spilled, the last granule may decide whether a request fits. So wait for
  // the prefetches to the device, which the driver's figure then includes.
  const bool must_be_exact = may_use_headroom() && movable_device_bytes_ > 0;
  const size_t ours_before = held_.now + heap.backends.spill.leftover_bytes();
  bool has_all_migrated = false;
  size_t driver_free = 0;
  const Status status = arena_.unlocked([&] {
    if (heap.backend_cache != nullptr) heap.backend_cache->refresh();
    has_all_migrated = must_be_exact && heap.backends.spill.finish_prefetches();
    return heap.backends.context.free_bytes(driver_free, lifetime);
  });
  follow_backend_cache(heap);
  // If a segment was released meanwhile, the driver's figure may or may not include it. Ignore the
  // figure.
  if (status != Status::ok || releases_under_way_ > 0 || releases_ != releases_before ||
      has_neighbours()) {
    return status;
  }

  // The driver's figure may or may not include the device parts of movable segments, and other
  // threads' reservations. So it gives only a lower and an upper bound for `outside_`. On a full
  // device even memory that has finished migrating may have been evicted again.
  const size_t in_flight = ever_reserved_ - finished_before;
  const size_t unseen =
      has_all_migrated && driver_free >= sizing::granule ? 0 : movable_device_bytes_;
  const size_t used = saturating_sub(options_.device_bytes, driver_free);
  // Usage that the driver's leftovers could explain is not blamed on other processes. Otherwise
  // each move to the host would look as if another process had grown, and would cause a further
  // move.
  const size_t most_ours = std::max(ours_before, held_.now + heap.backends.spill.leftover_bytes());
  notice_exits({{used, on_device(), most_ours - held_.now}, number, releases_, mark});
  outside_ = std::clamp(outside_, saturating_sub(used, most_ours + in_flight),
                        saturating_sub(used, saturating_sub(held_.now, unseen + in_flight)));
  publish();
  return status;
}

/// Movable memory can hide another program's exit from the bounds in `observe`. But the driver's
/// figure then falls while this process's figures stay as they were.
void Budget::notice_exits(const Observation& now) noexcept {
  // Another thread has asked the driver meanwhile, and its figure may be the newer one.
  if (now.number <= last_observed_.number) return;
  const Observation before = std::exchange(last_observed_, now);
  if (spilled_.now == 0 || before.releases != now.releases) return;
  const size_t fall = unexplained_fall(before, now, demoted_since(before.demotion_mark));
  outside_ -= std::min(unshared(), fall);
}

std::optional<Budget::Reading> Budget::read_driver(Heap& heap) {
  follow_program_pools();
  const std::uint64_t releases_before = releases_;
  const size_t finished_before = ever_reserved_ - in_reservations_;
  const size_t held = on_device() + slack_;
  size_t driver_free = 0;
  const Status status = arena_.unlocked([&, lifetime = heap.lifetime.load()] {
    return heap.backends.context.free_bytes(driver_free, lifetime);
  });
  if (status != Status::ok) return std::nullopt;
  // Memory that has come or gone meanwhile may or may not be in the driver's figure.
  const size_t now = on_device() + slack_;
  const size_t certain = saturating_sub(std::min(held, now), bytes_leaving_);
  if (releases_ != releases_before && ever_reserved_ != finished_before) return std::nullopt;
  return Reading{
      saturating_sub(options_.device_bytes, driver_free), certain,
      std::max(held, now) - certain + in_reservations_ + heap.backends.spill.leftover_bytes()};
}

void Budget::set_neighbours(std::optional<size_t> held, size_t unshared) noexcept {
  neighbours_ = held;
  last_observed_.used = 0;  // No fall is counted across this change.
  outside_ =
      std::min(options_.device_bytes, held.value_or(0) + unshared + natives_.held() + slack_);
  publish();
}

void Budget::follow_backend_cache(const Heap& heap, size_t change_in_blocks) noexcept {
  if (heap.backend_cache == nullptr) return;
  const size_t before = backend_cache.spare();
  backend_cache.update(heap.backend_cache->held(), change_in_blocks);
  change(nullptr, {.device = before}, {.device = backend_cache.spare()});
  arena_.stats.backend_cache_changed(before, backend_cache.spare());
}

Status Budget::quote(Heap& heap, std::optional<std::uint64_t> lifetime, size_t extra,
                     size_t entitlement, size_t& bytes) {
  if (const Status status = observe(heap, lifetime); status != Status::ok) return status;
  size_t usable = idle();
  for (const Pool* pool : heap.pools.routed()) usable -= pool->likely_overhang(heap.idle);
  // Under SPILLWAY_OVERSUBSCRIBE, what has spilled counts as used. An automatic headroom isn't
  // subtracted as well, because the bytes that it has pushed to the host are among those.
  const size_t left = extra > 0
                          ? saturating_sub(room(fixed_headroom(), usable) + extra, spilled_.now)
                          : room(headroom(Headroom::required), usable);
  const size_t after_yields = saturating_sub(std::min(entitlement, device_limit()) + usable + extra,
                                             on_device() + spilled_.now);
  const size_t most = entitlement > 0 ? std::max(left, after_yields) : left;
  bytes = round_down(saturating_sub(most, in_reservations_), sizing::granule);
  arena_.start_quote();
  return Status::ok;
}

size_t Budget::headroom(Headroom kind) const noexcept {
  if (kind == Headroom::none) return 0;
  if (options_.headroom) return *options_.headroom;
  if (kind == Headroom::spilling || (spilled_.now > 0 && kind != Headroom::before_spilling)) {
    return sizing::automatic_headroom(options_.device_bytes, true);
  }
  // Where nothing can spill, no memory could be moved to make way for a module, so there is no
  // automatic headroom. All contexts of a device spill in the same way, so any heap can be asked.
  const bool may_spill = !arena_.heaps.empty() && arena_.heaps.front().backends.spill.may_spill();
  if (kind == Headroom::required || !may_spill) return 0;
  return sizing::automatic_headroom(options_.device_bytes, false);
}

/// If there is no headroom to keep and no movable memory that the driver might evict, only the
/// limit is checked. The driver is then the best judge of what fits.
bool Budget::admits(size_t bytes, size_t cost, size_t headroom) const noexcept {
  if (!is_within_limit(bytes)) return false;
  return (headroom == 0 && movable_device_bytes_ == 0) || cost <= saturating_sub(free(), headroom);
}

bool Budget::should_refuse_first(size_t bytes, Refusal refusal) const noexcept {
  // Don't refuse a request that only the automatic headroom holds back. Without Spillway the driver
  // would have served it.
  if (spilled() > 0 && spilled() + bytes <= room(fixed_headroom())) return false;
  return refusal == Refusal::again ||
         (refusal == Refusal::if_due &&
          sizing::refusal_is_due(spilled(), refusal_mark_, arena_.pressure));
}

bool Budget::would_fit_unpooled(size_t request) const noexcept {
  const size_t needed = arena_.occupancy.footprints + sizing::footprint(request);
  const size_t others = saturating_sub(outside_, slack_) + fixed_headroom();
  return needed <= limit() &&
         round_up(needed, sizing::granule) <= saturating_sub(options_.device_bytes, others);
}

bool Budget::may_overcommit(size_t request) const noexcept {
  const size_t most = arena_.pressure.capacity + sizing::most_overcommitted(options_.device_bytes);
  return held_.now + round_up(request, sizing::granule) <= std::min(limit(), most) &&
         would_fit_unpooled(request);
}

void Budget::describe(DeviceUsage& usage) const noexcept {
  usage.bytes_total = options_.device_bytes;
  usage.bytes_free = free();
  usage.bytes_native = std::min(natives_.live(), outside_);
  usage.bytes_native_cached = std::min(natives_.spare(), outside_ - usage.bytes_native);
  usage.bytes_outside = outside_ - usage.bytes_native - usage.bytes_native_cached;
  usage.bytes_reserved = held_;
  usage.bytes_spilled = spilled_;
  usage.bytes_yielded = yielded_;
  usage.bytes_idle = idle();
  usage.bytes_stranded += backend_cache.stranded();
  for (const Heap& heap : arena_.heaps) {
    usage.bytes_headroom = headroom();
    usage.largest_free_block = std::max(usage.largest_free_block, heap.pools.largest_free_block());
  }
}

/// Updates the totals when memory of `pool` changes from `before` to `after`. `pool` is null for
/// the spare memory in a backend's own cache.
void Budget::change(const Pool* pool, Split before, Split after) noexcept {
  held_.replace(before.device, after.device);
  change_spilled(before.host, after.host);
  if (pool == nullptr || !pool->traits.set_apart) {
    held_for_sizing_.replace(before.device, after.device);
  }
  if (pool != nullptr && pool->backend.traits.movable) {
    movable_device_bytes_ += after.device - before.device;
  }
  publish();
}

void Budget::change_spilled(size_t before, size_t after) noexcept {
  spilled_.replace(before, after);
  yielded_.now = std::min(yielded_.now, spilled_.now);
  if (spilled_.now == 0) refusal_mark_.reset();
  if (refusal_mark_ > spilled_.now) refusal_mark_ = spilled_.now;
}

/// Updates `slack_` after a segment has come or gone. The driver counts the slack as used, so it is
/// a part of `outside_`.
void Budget::follow_packing() noexcept {
  size_t slack = 0;
  for (const Heap& heap : arena_.heaps) slack += heap.packed.slack();
  outside_ = std::min(options_.device_bytes, saturating_sub(outside_ + slack, slack_));
  slack_ = slack;
  publish();
}

/// Updates what others read of the budget: whether launches are watched, `can_skip_budget`, and the
/// arena's `pressure`.
void Budget::publish() noexcept {
  const bool by_use = wants_movable_memory();
  const bool is_watched =
      spilled_.now > 0 || has_neighbours() || (by_use && room(0) < held_.now / 9);
  if (uses_ != nullptr) uses_->set_watching(is_watched);
  can_skip_budget_.store(device_limit() == unlimited && fixed_headroom() == 0 &&
                             spilled_.now == 0 && movable_device_bytes_ == 0 &&
                             options_.placement != Placement::use && !options_.shares,
                         std::memory_order_relaxed);
  arena_.pressure.capacity = std::min(limit(), options_.device_bytes - outside_);
  arena_.pressure.held = held_for_sizing_.now;
  arena_.pressure.peak_held = held_for_sizing_.peak + held_.now - held_for_sizing_.now;
}

}  // namespace spillway
