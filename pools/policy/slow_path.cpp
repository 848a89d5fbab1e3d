#include "pools/policy/slow_path.h"

#include "pools/base/no_cancellation.h"

namespace spillway {

Outcome SlowPath::run() {
  device_.pending.collect();
  device_.pending.collect_deferred(heap_);
  ++device_.migrator.requests_under_way;
  const ScopeExit done([this]() ARENA_LOCKED { --device_.migrator.requests_under_way; });
  const bool ended = retry_from_cache() || reserve_initial_size() || keep_room_for_modules() ||
                     release_surplus_and_grow() || is_forbidden_by_capture() ||
                     (device_.pending.finish_all() && retry_from_cache()) ||
                     (options_.resident ? allocate_resident() : allocate_or_spill());
  if (!ended || outcome_.refused_first) {
    arena_.stats.prepare(options_.site);
    arena_.stats.refused(account_, options_.site, bytes_, options_.call);
  }
  return std::move(outcome_);
}

/// The host runs ahead of the GPU. Without this, each of a stream's temporaries would spill anew.
bool SlowPath::reuse_in_stream_or(auto find_new_block) {
  device_.pending.wait_for_collection();
  arena_.prepare(heap_, options_.site);
  PendingFrees::Reuse reuse = device_.pending.take_from_stream(heap_, options_.stream, bytes_);
  if (reuse.block != nullptr) {
    outcome_.status = Status::ok;
    outcome_.address = arena_.hand_out(heap_, *reuse.block, account_, bytes_, options_.site);
    arena_.unlocked([&] { reuse.fence.reset(); });
    return true;
  }
  bytes_ = sizing::block_after_outgrowing(requested_, reuse.outgrown);
  if (bytes_ > requested_ && find_new_block()) return true;
  bytes_ = requested_;
  return find_new_block();
}

Outcome SlowPath::stand_in_from_pools() {
  if (serve([this]() ARENA_LOCKED { return heap_.pools.take(bytes_, arena_.pressure); })) {
    return std::move(outcome_);
  }
  reuse_in_stream_or([this]() ARENA_LOCKED {
    device_.pending.collect();
    return retry_from_cache() || release_surplus_and_grow() ||
           grow_by_the_least(Headroom::normal) ||
           (budget_.may_use_headroom() && grow_by_the_least(Headroom::none));
  });
  return std::move(outcome_);
}

Outcome SlowPath::stand_in_on_host() {
  const bool is_served = reuse_in_stream_or([this]() ARENA_LOCKED {
    if (scavenge() || serve_from_spilled() || serve_from_idle_spill()) return true;
    device_.reclaimer.release_surplus_if_idle(heap_, {}, [] { return true; });
    return spill(Headroom::spilling);
  });
  if (is_served || !heap_.backends.spill.may_spill()) return std::move(outcome_);
  if (budget_.spilled() > 0) {
    device_.pending.finish_all();
    if (trim(0) && spill(Headroom::spilling)) return std::move(outcome_);
  }
  if (!device_.options.headroom) spill(Headroom::none);
  return std::move(outcome_);
}

/// The second `scavenge` finds the segment of another thread that has just taken the headroom.
bool SlowPath::allocate_or_spill() {
  const NoCancellation no_cancellation;  // These steps make driver calls that the program didn't.
  return grow_after_trimming() || scavenge() || use_headroom() || scavenge() || refuse_first() ||
         demote_and_grow(Headroom::not_spilling) || spill(Headroom::spilling) || give_up_headroom();
}

bool SlowPath::allocate_resident() {
  const NoCancellation no_cancellation;
  route_ = heap_.pools.plain_route(bytes_, options_.mode);
  outcome_.why_not_spilled = why_resident;
  return grow_after_trimming() ||
         (budget_.may_use_headroom() && grow_by_the_least(Headroom::none)) ||
         demote_and_grow(Headroom::not_spilling) || grow_by_the_least(Headroom::none) ||
         scavenge() || demote_and_grow(Headroom::none);
}

bool SlowPath::serve(auto take) {
  outcome_.address = arena_.allocate(heap_, account_, requested_, options_.site, take);
  if (outcome_.address != 0) outcome_.status = Status::ok;
  return outcome_.address != 0;
}

/// If the cache still has nothing, it brings the budget up to date for the steps that follow.
bool SlowPath::retry_from_cache() {
  releases_seen_ = budget_.releases();
  if (serve([this]()
                ARENA_LOCKED { return heap_.pools.take(bytes_, options_, arena_.pressure); })) {
    return true;
  }
  // Every request to the driver's pool comes this way, and `cuMemGetInfo` costs more than most.
  const Pool& pool = *heap_.pools.route(bytes_, options_, arena_.pressure).pool;
  if (pool.backend.traits.has_own_cache && budget_.driver_pool.spare() >= bytes_) return false;
  return failed(budget_.observe(heap_));
}

/// Reserves SPILLWAY_INITIAL_POOL_SIZE, or as much as is free, if the request fits in that.
bool SlowPath::reserve_initial_size() {
  Reclaimer& reclaimer = device_.reclaimer;
  const size_t wanted = round_up(device_.options.initial_size, sizing::granule);
  if (bytes_ > wanted || options_.unpooled || options_.mode != Mode::automatic ||
      reclaimer.initial_heap != nullptr || heap_.pools.routed().empty()) {
    return false;
  }
  reclaimer.initial_heap = &heap_;
  outcome_.initial_shortfall = wanted;
  const size_t headroom = budget_.headroom(heap_);
  const size_t room = budget_.room(headroom, budget_.driver_pool.spare());
  const size_t size = std::min(wanted, round_down(room, sizing::granule));
  Pool& pool = *heap_.pools.routed().back();
  GrowthPlan plan;
  if (bytes_ > size ||
      device_.grower.grow(heap_, {&pool, size}, size, headroom, plan) != Status::ok) {
    return false;
  }
  outcome_.initial_shortfall -= size;
  if (!pool.traits.reserved) reclaimer.least_kept = size;
  if (pool.backend.traits.has_own_cache) reclaimer.release_idle(0);  // Into that cache.
  return retry_from_cache();
}

/// A few large blocks can fill the device before the first launch has loaded its module. So the one
/// that would leave too little that is free, idle or movable gets movable memory itself.
bool SlowPath::keep_room_for_modules() {
  if (options_.in_headroom != InHeadroom::movable_early || !budget_.may_use_headroom() ||
      !sizing::is_large(bytes_, arena_.pressure) || options_.mode != Mode::automatic ||
      options_.resident || options_.during_capture || heap_.backends.movable != nullptr) {
    return false;
  }
  const size_t wanted = saturating_sub(sizing::room_for_modules(device_.options.device_bytes),
                                       budget_.movable_device_bytes() + budget_.idle());
  budget_.wait_for_turn(in_granules(), wanted);
  return in_granules() <= budget_.room(0) &&
         !budget_.admits(in_granules(), in_granules(), wanted) &&
         add_movable_segment(in_granules(), true);
}

/// Idle segments that the new one would make surplus go first, so that they don't add to the peak.
bool SlowPath::release_surplus_and_grow() {
  route_ = heap_.pools.route(bytes_, options_, arena_.pressure);
  const Reclaimer::Growth growth{route_.pool->least_growth(bytes_, route_.size, arena_.pressure),
                                 bytes_};
  bool had_surplus = false;
  for (Heap& heap : arena_.heaps) {
    had_surplus |= device_.reclaimer.surplus(heap, growth) != nullptr;
    device_.reclaimer.release_surplus_if_idle(heap, growth, [] { return true; });
  }
  // Movable memory is allocated in the relaxed capture mode, where the driver forbids nothing.
  return (had_surplus && retry_from_cache()) ||
         (route_.pool->backend.traits.movable && is_forbidden_by_capture()) ||
         grow(route_, Headroom::normal);
}

bool SlowPath::is_forbidden_by_capture() {
  return options_.during_capture &&
         failed(arena_.unlocked([this] { return heap_.backends.context.probe_alloc_allowed(); }));
}

/// At first only as much is released as the request lacks, since the rest is still a useful cache.
bool SlowPath::grow_after_trimming() {
  // Pending frees may just have gone into the backend's own cache.
  if (route_.pool->backend.traits.has_own_cache && grow(route_, Headroom::normal)) return true;
  if ((trim(lacking()) && retry_from_cache()) || grow_by_the_least(Headroom::normal)) return true;
  budget_.trim_program_pools();
  return trim(unlimited) && (retry_from_cache() || grow_by_the_least(Headroom::normal));
}

bool SlowPath::trim(size_t wanted) {
  device_.reclaimer.release_idle(wanted);
  budget_.wait_for_releases();  // What other threads are releasing is no reason to spill.
  return budget_.releases() != releases_seen_;
}

bool SlowPath::scavenge() {
  outcome_.lacking = lacking();
  return serve([this]() ARENA_LOCKED { return heap_.pools.scavenge(bytes_, options_); });
}

/// Until something has spilled, a request gets the automatic headroom, as it would without
/// Spillway. Where `InHeadroom` allows, it gets evictable memory there, so that a module can still
/// load later.
bool SlowPath::use_headroom() {
  if (!budget_.may_use_headroom()) return false;
  if (route_.pool->backend.traits.movable) return grow_by_the_least(Headroom::none);
  budget_.wait_for_turn(in_granules(), 0);
  const size_t headroom = budget_.headroom(heap_);
  const bool is_any_size = options_.in_headroom >= InHeadroom::movable;
  const bool is_small = options_.in_headroom == InHeadroom::movable_if_small &&
                        bytes_ < std::max(headroom, sizing::granule);
  const bool may_be_evictable =
      headroom > 0 && options_.mode == Mode::automatic && (is_any_size || is_small);
  if (may_be_evictable && serve_from_spilled()) return true;
  if (may_be_evictable && (is_any_size || budget_.movable_device_bytes() < headroom) &&
      in_granules() <= budget_.room(0) && add_movable_segment(in_granules(), true)) {
    return true;
  }
  if (grow_by_the_least(Headroom::none)) return true;

  // With small blocks in evictable segments, the driver packs the others differently than it would
  // have alone, and may need a few granules more. That must not cost an unpooled caller a request.
  // So it is served a little beyond the device's size, and the driver evicts what doesn't fit.
  const PoolTraits& pool = route_.pool->traits;
  return !pool.cached && !pool.set_apart && heap_.has_had_shared_evictable &&
         budget_.may_overcommit(bytes_) &&
         ((!may_be_evictable && grow(route_, std::nullopt)) ||
          add_movable_segment(in_granules(), true));
}

bool SlowPath::refuse_first() {
  if (!heap_.backends.spill.may_spill()) return false;
  outcome_.refused_first = budget_.should_refuse_first(in_granules(), options_.refusal);
  if (outcome_.refused_first) device_.migrator.hold_off(2);  // What it frees is for its retry.
  return outcome_.refused_first;
}

/// Only if that makes enough room. The block whose free made room for the promotion may have been
/// placed before anything spilled, so its successor gets that smaller headroom too.
bool SlowPath::demote_and_grow(Headroom headroom) {
  const bool cannot_spill = options_.resident && !options_.is_probe;
  const size_t demotable = device_.migrator.demotable(cannot_spill);
  if (demotable == 0 || demotable < lacking(headroom)) return false;
  outcome_.demoted += device_.migrator.demote(lacking(Headroom::spilling), cannot_spill);
  return failed(budget_.observe(heap_)) || grow_by_the_least(headroom);
}

bool SlowPath::spill(Headroom headroom) {
  budget_.wait_for_turn(in_granules(), budget_.headroom(heap_, headroom));
  const size_t room = budget_.room(budget_.headroom(heap_, headroom));
  return serve_from_spilled() || add_movable_segment(sizing::device_share(bytes_, room), false);
}

/// An automatic headroom is a precaution, and not worth a refusal. One that the user set stays.
bool SlowPath::give_up_headroom() {
  return !device_.options.headroom &&
         (grow_by_the_least(Headroom::none) || demote_and_grow(Headroom::none) ||
          (heap_.backends.spill.may_spill() && spill(Headroom::none)));
}

/// It repeats if another thread takes part of the planned place while the rest is being mapped.
bool SlowPath::grow(Route route, std::optional<Headroom> headroom) {
  for (GrowthPlan plan;;) {
    const auto left_free = headroom ? budget_.headroom(heap_, *headroom) : std::optional<size_t>();
    const Status status = device_.grower.grow(heap_, route, bytes_, left_free, plan, options_);
    if (status != Status::ok) return failed(status);
    if (serve_at(*route.pool, plan.block)) return true;
  }
}

/// The driver takes a whole granule for a small request too, so a segment shrinks below that last.
/// And a plain allocation may fit where another backend's memory doesn't, which beats a spill.
bool SlowPath::grow_by_the_least(Headroom headroom) {
  const size_t granules = std::min(route_.size, in_granules());
  const size_t footprint = sizing::footprint(bytes_);
  const Route plain =
      route_.pool->backend.traits.movable ? route_ : heap_.pools.plain_route(bytes_);
  return grow({route_.pool, granules}, headroom) ||
         (footprint < granules && grow({route_.pool, footprint}, headroom)) ||
         (&route_.pool->backend != &plain.pool->backend && grow(plain, headroom));
}

bool SlowPath::add_movable_segment(size_t device_bytes, bool evictable) {
  Pool& pool = heap_.pools.spill_pool(bytes_);
  GrowthPlan plan{.extents = {{.size = in_granules(), .host_bytes = in_granules() - device_bytes}},
                  .evictable = evictable,
                  .call = options_.call,
                  .site = options_.site};
  if (device_.grower.acquire(heap_, pool, plan, device_bytes) != Status::ok) {
    if (!evictable) outcome_.why_not_spilled = std::move(plan.why_not);
    return false;
  }
  outcome_.host_bytes = plan.extents.front().host_bytes;
  if (outcome_.host_bytes > 0) budget_.note_spill(options_.refusal);
  return serve_at(pool, plan.block);
}

bool SlowPath::serve_at(Pool& pool, Address start) {
  Segment* segment = arena_.segments.find(start);
  if (segment == nullptr || segment->pool != &pool) return false;
  pool.largest_request = std::max(pool.largest_request, sizing::footprint(bytes_));
  return serve([&] { return pool.take_at(*segment, start, bytes_); });
}

bool SlowPath::serve_from_spilled() {
  return serve([this]() ARENA_LOCKED { return heap_.pools.take_spilled(bytes_); });
}

/// Spilled segments aren't cached, but on a busy GPU they stay until it is safe to release them.
bool SlowPath::serve_from_idle_spill() {
  Pool& pool = heap_.pools.spill_pool(bytes_);
  for (const Segment& segment : heap_.idle) {
    if (segment.cached) break;
    const size_t size = segment.extent.size;
    if (segment.pool == &pool && size >= bytes_ && size <= largest_block()) {
      return serve_at(pool, segment.extent.base);
    }
  }
  return false;
}

size_t SlowPath::largest_block() const {
  return sizing::largest_exclusive_segment(bytes_, arena_.pressure);
}

size_t SlowPath::lacking(Headroom headroom) const {
  return saturating_sub(in_granules(), budget_.room(budget_.headroom(heap_, headroom)));
}

bool SlowPath::failed(Status status) noexcept {
  if (status == Status::ok || status == Status::out_of_memory) return false;
  outcome_.status = status;
  return true;
}

}  // namespace spillway
