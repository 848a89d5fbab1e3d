#include "pools/policy/pooled_request.h"

namespace spillway {

/// A request that might be exported stays plain, by the same rule as in the headroom.
AllocOptions PooledRequest::options_for(const Budget& budget, const Request& request) {
  const Backends& backends = request.heap.backends;
  AllocOptions options = request.options;
  options.prefers_movable =
      backends.movable_after_spill != nullptr && budget.wants_movable_memory() &&
      backends.spill.can_move() && request.bytes > sizing::largest_small && !options.resident &&
      options.mode == Mode::automatic && options.in_headroom != InHeadroom::plain;
  return options;
}

bool PooledRequest::allocate_as_usual() {
  device_.pending.collect();
  device_.pending.collect_deferred(heap_);
  return retry_from_cache() || reserve_initial_size() || keep_room_for_modules() ||
         release_surplus_and_grow() || is_forbidden_by_capture();
}

/// A resident request needs plain memory, and takes a gap in another pool only as a last resort.
bool PooledRequest::reclaim_and_allocate() {
  if (device_.pending.finish_all() && retry_from_cache()) return true;
  if (!options.resident) return release_idle_and_grow() || scavenge();
  route_ = heap_.pools.plain_route(block_size_, options.mode);
  return release_idle_and_grow();
}

/// `scavenge` finds the segment of another thread that has just taken the headroom.
bool PooledRequest::allocate_in_headroom() {
  if (options.resident) return grow_by_the_least(Headroom::none);
  return grow_into_headroom() || scavenge();
}

bool PooledRequest::allocate_on_device(Headroom headroom) {
  return grow_by_the_least(headroom) ||
         (options.resident && headroom == Headroom::none && scavenge());
}

bool PooledRequest::spill(Headroom headroom) {
  budget_.wait_for_turn(segment_size(), budget_.headroom(headroom));
  const size_t room = budget_.room(budget_.headroom(headroom));
  return serve_from_spilled() ||
         add_movable_segment(sizing::device_share(block_size_, room), false);
}

/// Reuses a block that the same stream has freed, although its work may not have ended. The host
/// runs ahead of the GPU, so without this each of a stream's temporaries would spill anew.
bool PooledRequest::reuse_in_stream_or(bool must_suit_well, auto find_new_block) {
  device_.pending.wait_for_collection();
  arena_.prepare(heap_, options.site);
  PendingFrees::Reuse reuse =
      device_.pending.take_from_stream(heap_, options.stream, block_size_, must_suit_well);
  if (reuse.block != nullptr) {
    outcome.status = Status::ok;
    outcome.address = arena_.hand_out(heap_, *reuse.block, account, block_size_, options.site);
    arena_.unlocked([&] { reuse.fence.reset(); });
    return true;
  }
  block_size_ = sizing::block_after_outgrowing(bytes, reuse.outgrown);
  if (block_size_ > bytes && find_new_block()) return true;
  block_size_ = bytes;
  return find_new_block();
}

bool PooledRequest::serve_async_from_pools() {
  return serve([this]() ARENA_LOCKED { return heap_.pools.take(block_size_, arena_.pressure); }) ||
         reuse_in_stream_or(true, [this]() ARENA_LOCKED {
           device_.pending.collect();
           return retry_from_cache() || release_surplus_and_grow() ||
                  grow_by_the_least(Headroom::preferred) ||
                  (budget_.may_use_headroom() && grow_by_the_least(Headroom::none));
         });
}

bool PooledRequest::serve_async_by_spilling() {
  const bool is_served = reuse_in_stream_or(false, [this]() ARENA_LOCKED {
    const auto take = [this]()
                          ARENA_LOCKED { return heap_.pools.take(block_size_, arena_.pressure); };
    if (serve(take) || scavenge() || serve_from_spilled() || serve_from_idle_spill()) return true;
    device_.reclaimer.release_surplus_if_idle(heap_, {}, always);
    return spill(Headroom::spilling);
  });
  if (is_served || !may_spill() || budget_.spilled() == 0) return is_served;
  // Spilled blocks that the program has freed may be what fills the host.
  device_.pending.finish_all();
  return release_idle(0) && spill(Headroom::spilling);
}

bool PooledRequest::serve(auto take) {
  outcome.address = arena_.allocate(heap_, account, bytes, options.site, take);
  if (outcome.address != 0) outcome.status = Status::ok;
  return outcome.address != 0;
}

/// If the cache still has nothing, this brings the budget up to date for the steps that follow.
bool PooledRequest::retry_from_cache() {
  releases_seen_ = budget_.releases();
  if (serve([this]()
                ARENA_LOCKED { return heap_.pools.take(block_size_, options, arena_.pressure); })) {
    return true;
  }
  // Every request to a backend with its own cache comes this way, and `cuMemGetInfo` would cost
  // more than the request itself.
  const Pool& pool = *heap_.pools.route(block_size_, options, arena_.pressure).pool;
  if (pool.backend.traits.has_own_cache && budget_.backend_cache.spare() >= block_size_)
    return false;
  return failed(budget_.observe(heap_));
}

/// Reserves SPILLWAY_INITIAL_POOL_SIZE, or as much as is free, if the request fits in that.
bool PooledRequest::reserve_initial_size() {
  Reclaimer& reclaimer = device_.reclaimer;
  const size_t wanted = round_up(device_.options.initial_size, sizing::granule);
  if (block_size_ > wanted || options.unpooled || options.mode != Mode::automatic ||
      reclaimer.initial_heap != nullptr || heap_.pools.routed().empty()) {
    return false;
  }
  reclaimer.initial_heap = &heap_;
  outcome.initial_shortfall = wanted;
  const size_t headroom = budget_.headroom();
  const size_t room = budget_.room(headroom, budget_.backend_cache.spare());
  const size_t size = std::min(wanted, round_down(room, sizing::granule));
  Pool& pool = *heap_.pools.routed().back();
  GrowthPlan plan;
  if (block_size_ > size ||
      device_.grower.grow(heap_, {&pool, size}, size, headroom, plan) != Status::ok) {
    return false;
  }
  outcome.initial_shortfall -= size;
  if (!pool.traits.reserved) reclaimer.least_kept = size;
  if (pool.backend.traits.has_own_cache)
    reclaimer.release_idle(0);  // The segment goes into that cache.
  return retry_from_cache();
}

/// A few large blocks can fill the device before the first launch has loaded its module. So if this
/// block would leave too little memory that is free, idle or movable, it gets movable memory.
bool PooledRequest::keep_room_for_modules() {
  if (options.in_headroom != InHeadroom::movable_early || !budget_.may_use_headroom() ||
      !sizing::is_large(block_size_, arena_.pressure) || options.mode != Mode::automatic ||
      options.resident || options.during_capture || options.prefers_movable ||
      heap_.backends.movable != nullptr) {
    return false;
  }
  const size_t wanted = saturating_sub(sizing::room_for_modules(device_.options.device_bytes),
                                       budget_.movable_device_bytes() + budget_.idle());
  budget_.wait_for_turn(segment_size(), wanted);
  return segment_size() <= budget_.room(0) &&
         !budget_.admits(segment_size(), segment_size(), wanted) &&
         add_movable_segment(segment_size(), true);
}

/// Idle segments that would be surplus beside the new segment are released first, so that they
/// don't add to the peak.
bool PooledRequest::release_surplus_and_grow() {
  route_ = heap_.pools.route(block_size_, options, arena_.pressure);
  const Reclaimer::Growth growth{
      route_.pool->least_growth(block_size_, route_.size, arena_.pressure), block_size_};
  bool had_surplus = false;
  for (Heap& heap : arena_.heaps) {
    had_surplus |= device_.reclaimer.surplus(heap, growth) != nullptr;
    device_.reclaimer.release_surplus_if_idle(heap, growth, always);
  }
  // Movable memory is allocated in the relaxed capture mode, where the driver forbids nothing.
  return (had_surplus && retry_from_cache()) ||
         (route_.pool->backend.traits.movable && is_forbidden_by_capture()) ||
         grow(route_, Headroom::preferred);
}

bool PooledRequest::is_forbidden_by_capture() {
  return options.during_capture &&
         failed(arena_.unlocked([this] { return heap_.backends.context.probe_alloc_allowed(); }));
}

/// At first only as much is released as the request lacks, since the rest is still a useful cache.
bool PooledRequest::release_idle_and_grow() {
  // Pending frees may just have gone into the backend's own cache.
  if (route_.pool->backend.traits.has_own_cache && grow(route_, Headroom::preferred)) return true;
  const size_t lacking = saturating_sub(segment_size(), budget_.room(budget_.headroom()));
  if ((release_idle(lacking) && retry_from_cache()) || grow_by_the_least(Headroom::preferred))
    return true;
  budget_.trim_program_pools();
  return release_idle(unlimited) && (retry_from_cache() || grow_by_the_least(Headroom::preferred));
}

bool PooledRequest::release_idle(size_t wanted) {
  device_.reclaimer.release_idle(wanted);
  budget_.wait_for_releases();  // What other threads are releasing is no reason to spill.
  return budget_.releases() != releases_seen_;
}

bool PooledRequest::scavenge() {
  return serve([this]() ARENA_LOCKED { return heap_.pools.scavenge(block_size_, options); });
}

/// Until something has spilled, a request gets the automatic headroom, as it would without
/// Spillway. Where `InHeadroom` allows, it gets evictable memory there, so that a module can still
/// load later.
bool PooledRequest::grow_into_headroom() {
  if (route_.pool->backend.traits.movable) return grow_by_the_least(Headroom::none);
  budget_.wait_for_turn(segment_size(), 0);
  const size_t headroom = budget_.headroom();
  const bool is_any_size = options.in_headroom >= InHeadroom::movable;
  const bool is_small = options.in_headroom == InHeadroom::movable_if_small &&
                        block_size_ < std::max(headroom, sizing::granule);
  const bool may_be_evictable =
      headroom > 0 && options.mode == Mode::automatic && (is_any_size || is_small);
  if (may_be_evictable && serve_from_spilled()) return true;
  if (may_be_evictable && (is_any_size || budget_.movable_device_bytes() < headroom) &&
      segment_size() <= budget_.room(0) && add_movable_segment(segment_size(), true)) {
    return true;
  }
  if (grow_by_the_least(Headroom::none)) return true;

  // With small blocks in evictable segments, the driver packs the others differently than it would
  // have alone, and may need a few granules more. That must not cost an unpooled caller a request.
  // So it is served a little beyond the device's size, and the driver evicts what doesn't fit.
  const PoolTraits& pool = route_.pool->traits;
  return !pool.cached && !pool.set_apart && heap_.has_had_shared_evictable &&
         budget_.may_overcommit(block_size_) &&
         ((!may_be_evictable && grow(route_, std::nullopt)) ||
          add_movable_segment(segment_size(), true));
}

/// The loop repeats if another thread takes part of the planned addresses while the rest are being
/// mapped.
bool PooledRequest::grow(Route route, std::optional<Headroom> headroom) {
  for (GrowthPlan plan;;) {
    const auto left_free = headroom ? budget_.headroom(*headroom) : std::optional<size_t>();
    const Status status = device_.grower.grow(heap_, route, block_size_, left_free, plan, options);
    if (status != Status::ok) return failed(status);
    if (serve_at(*route.pool, plan.block)) return true;
  }
}

/// Tries ever smaller segments. The driver takes a whole granule for a small request too, so a
/// segment below that size comes second. Last comes a plain allocation, which may fit where another
/// backend's memory doesn't, and is better than a spill.
bool PooledRequest::grow_by_the_least(Headroom headroom) {
  const size_t granules = std::min(route_.size, segment_size());
  const size_t footprint = sizing::footprint(block_size_);
  const Route plain = route_.pool->backend.traits.movable && !options.prefers_movable
                          ? route_
                          : heap_.pools.plain_route(block_size_);
  return grow({route_.pool, granules}, headroom) ||
         (footprint < granules && grow({route_.pool, footprint}, headroom)) ||
         (&route_.pool->backend != &plain.pool->backend && grow(plain, headroom));
}

bool PooledRequest::add_movable_segment(size_t device_bytes, bool evictable) {
  Pool& pool = heap_.pools.spill_pool(block_size_);
  GrowthPlan plan{
      .extents = {{.size = segment_size()}},
      .granules = std::make_shared<GranuleMap>(segment_size(), segment_size() - device_bytes),
      .evictable = evictable,
      .call = options.call,
      .site = options.site};
  if (device_.grower.acquire(heap_, pool, plan, device_bytes) != Status::ok) {
    if (!evictable) outcome.why_not_spilled = std::move(plan.why_not);
    return false;
  }
  outcome.host_bytes = plan.granules->host_bytes();
  if (outcome.host_bytes > 0) budget_.note_spill(options.refusal);
  return serve_at(pool, plan.block);
}

bool PooledRequest::serve_at(Pool& pool, Address start) {
  Segment* segment = arena_.segments.find(start);
  if (segment == nullptr || segment->pool != &pool) return false;
  pool.largest_request = std::max(pool.largest_request, sizing::footprint(block_size_));
  return serve([&] { return pool.take_at(*segment, start, block_size_); });
}

bool PooledRequest::serve_from_spilled() {
  return serve([this]() ARENA_LOCKED { return heap_.pools.take_spilled(block_size_); });
}

/// Spilled segments aren't cached, but on a busy GPU an idle one stays until it can be released
/// without a wait. It can serve a request meanwhile.
bool PooledRequest::serve_from_idle_spill() {
  Pool& pool = heap_.pools.spill_pool(block_size_);
  for (const Segment& segment : heap_.idle) {
    if (segment.cached) break;
    const size_t size = segment.extent.size;
    if (segment.pool == &pool && size >= block_size_ &&
        size <= sizing::largest_exclusive_segment(block_size_, arena_.pressure)) {
      return serve_at(pool, segment.extent.base);
    }
  }
  return false;
}

bool PooledRequest::failed(Status status) noexcept {
  if (status == Status::ok || status == Status::out_of_memory) return false;
  outcome.status = status;
  return true;
}

}  // namespace spillway
