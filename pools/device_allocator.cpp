#include "pools/device_allocator.h"

#include "pools/policy/pooled_request.h"

namespace spillway {

Heap& DeviceAllocator::add_heap(const Backends& backends, const Arena::MakeRouter& router,
                                const std::optional<Backends>& for_stand_ins) {
  const Arena::Lock locked(arena());
  // The heap of stand-ins is added first. A free searches the newest heap first, and most frees are
  // for the ordinary heap.
  Heap* stand_ins = !for_stand_ins ? nullptr : &arena().add_heap(*for_stand_ins, [&](auto& store) {
    const bool has_pools = for_stand_ins->movable != nullptr;
    return has_pools ? make_router(parts_.options, *for_stand_ins, store) : nullptr;
  });
  Heap& heap = arena().add_heap(backends, [&](BlockStore& store) {
    return router ? router(store) : make_router(parts_.options, backends, store);
  });
  if (backends.movable_after_spill != nullptr) {
    Backends movable = backends;
    movable.movable = backends.movable_after_spill;
    heap.pools.add_movable_router(make_router(parts_.options, movable, arena().store));
  }
  heap.stand_ins = stand_ins;
  return heap;
}

void DeviceAllocator::drop(Heap& heap) {
  const Arena::Lock locked(arena());
  if (heap.stand_ins != nullptr) parts_.reclaimer.drop(*heap.stand_ins);
  parts_.reclaimer.drop(heap);
}

Account& DeviceAllocator::open_account(std::uint64_t id, int thread_id, const std::string& name,
                                       Address stream_handle) {
  const Arena::Lock locked(arena());
  return arena().stats.accounts().open(id, thread_id, name, stream_handle);
}

void DeviceAllocator::close_account(std::uint64_t id, const std::string& name) {
  const Arena::Lock locked(arena());
  arena().stats.accounts().close(id, name);
}

[[gnu::flatten]] Address DeviceAllocator::allocate_cached(Heap& heap, Account& account,
                                                          size_t bytes, SiteId site) {
  const Arena::Lock locked(arena());
  if (parts_.options.freeing == Freeing::deferred) [[unlikely]] {
    parts_.pending.collect_deferred(heap);
  }
  return arena().allocate(heap, account, bytes, site,
                          [&]() ARENA_LOCKED { return heap.pools.take(bytes, arena().pressure); });
}

Address DeviceAllocator::allocate_cached(const Request& request) {
  if (request.options.unpooled) return 0;
  Heap& heap = request.heap;
  const Arena::Lock locked(arena());
  parts_.pending.collect_deferred(heap);
  return arena().allocate(
      heap, request.account, request.bytes, request.options.site, [&]() ARENA_LOCKED {
        return heap.pools.take(request.bytes, request.options, arena().pressure);
      });
}

Outcome DeviceAllocator::allocate_slowly(const Request& request) {
  const Arena::Lock locked(arena());
  PooledRequest pooled(parts_, request);
  Outcome outcome = run_slow_path(parts_, pooled);
  // Under other placements, only the last large blocks would be evictable. Under `use` the driver
  // would take the oldest memory, which is usually a model's weights.
  if (outcome.address != 0 && parts_.options.placement == Placement::use &&
      request.options.in_headroom == InHeadroom::movable_early &&
      sizing::is_large(request.bytes, arena().pressure) &&
      parts_.budget.excess(sizing::room_for_modules(parts_.options.device_bytes)) > 0) {
    parts_.residency.offer_for_eviction(arena().segments.find(outcome.address)->extent.base);
  }
  return outcome;
}

[[gnu::flatten]] Status DeviceAllocator::free(Address address) {
  FreeRequest request;
  if (const Status status = arena().begin_free(address, request); status != Status::ok) {
    return status;
  }
  Heap& heap = *request.heap;
  const PendingFrees::Mark before_wait = parts_.pending.mark();
  if (parts_.options.freeing == Freeing::deferred) [[unlikely]] {
    if (const std::optional<Status> status = free_deferred(request, before_wait)) return *status;
  }
  if (const Status status = heap.backends.context.wait(); status != Status::ok) [[unlikely]] {
    return free_after_failed_wait(request, status);
  }
  const Arena::Lock locked(arena());
  Block* block = arena().take_back(request);
  if (block == nullptr) [[unlikely]] {
    return arena().why_gone(request);
  }
  heap.release(*block);
  // The context has just been synchronized, so this is a safe moment to finish pending frees and to
  // release surplus segments.
  if (!parts_.pending.empty() || parts_.budget.spilled_segments() > 0 ||
      parts_.reclaimer.surplus(heap, {}) != nullptr) [[unlikely]] {
    parts_.pending.collect(&heap, before_wait);
    if (heap.stand_ins != nullptr && parts_.reclaimer.surplus(*heap.stand_ins, {}) != nullptr) {
      parts_.reclaimer.release_surplus(*heap.stand_ins);
    }
    parts_.reclaimer.release_surplus(heap);
  }
  return Status::ok;
}

[[gnu::noinline]] std::optional<Status> DeviceAllocator::free_deferred(
    const FreeRequest& request, PendingFrees::Mark before) try {
  std::unique_ptr<Fence> fence = request.heap->backends.context.fence(request.lifetime);
  if (fence == nullptr) return std::nullopt;
  const Arena::Lock locked(arena());
  return parts_.pending.defer(request, fence, before);
} catch (const std::bad_alloc&) {
  return std::nullopt;
}

/// If the driver would have refused the free, the program keeps its block and gets the error.
[[gnu::noinline]] Status DeviceAllocator::free_after_failed_wait(const FreeRequest& request,
                                                                 Status why) {
  if (why == Status::cannot_wait) why = request.heap->backends.context.probe_alloc_allowed();
  if (why != Status::ok) return why;
  std::unique_ptr<Fence> none;
  const Arena::Lock locked(arena());
  return parts_.pending.free_behind(request, none);
}

Status DeviceAllocator::free_behind(Address address, std::unique_ptr<Fence> fence,
                                    StreamKey stream) {
  FreeRequest request;
  if (arena().begin_free(address, request) != Status::ok) return Status::no_such_block;
  const Arena::Lock locked(arena());
  return parts_.pending.free_behind(request, fence, stream);
}

void DeviceAllocator::expect_exports(bool are_expected) {
  const Arena::Lock locked(arena());
  arena().pressure.exports = are_expected;
}

void DeviceAllocator::finish_deferred_frees(Heap& heap) {
  const Arena::Lock locked(arena());
  parts_.pending.finish_deferred(heap);
}

Status DeviceAllocator::quote_free_bytes(Heap& heap, size_t& bytes, size_t extra) {
  const Arena::Lock locked(arena());
  return quote(heap, std::nullopt, bytes, extra);
}

bool DeviceAllocator::quote_free_bytes(size_t& bytes, size_t extra) {
  const Arena::Lock locked(arena());
  Heap* heap = arena().live_heap();
  return heap != nullptr && quote(*heap, heap->lifetime.load(), bytes, extra) == Status::ok;
}

Status DeviceAllocator::quote(Heap& heap, std::optional<std::uint64_t> lifetime, size_t& bytes,
                              size_t extra) {
  parts_.pending.collect();
  parts_.pending.collect_deferred(heap);
  parts_.reclaimer.trim_backend_cache_for_quote(heap);
  parts_.sharing.review();
  return parts_.budget.quote(heap, lifetime, extra, parts_.sharing.entitlement(), bytes);
}

Status DeviceAllocator::observe(Heap& heap) {
  const Arena::Lock locked(arena());
  return parts_.budget.observe(heap);
}

size_t DeviceAllocator::trim() {
  const Arena::Lock locked(arena());
  parts_.pending.finish_all();
  parts_.reclaimer.release_idle_on_host();
  return parts_.reclaimer.release_idle(unlimited);
}

size_t DeviceAllocator::make_room() {
  const size_t released = trim();
  const Arena::Lock locked(arena());
  return released + parts_.budget.trim_program_pools() + parts_.residency.demote(unlimited, true);
}

void DeviceAllocator::sweep(ShouldContinue should_continue) {
  const Arena::Lock locked(arena());
  ++arena().occupancy.sweeps;
  arena().stats.tick();
  if (should_continue()) parts_.pending.collect();
  for (Heap& heap : arena().heaps) {
    if (should_continue()) parts_.pending.collect_deferred(heap);
    if (should_continue()) parts_.pending.collect_if_idle(heap);
    parts_.reclaimer.release_surplus_if_idle(heap, {}, should_continue);
    if (should_continue()) parts_.reclaimer.sweep_backend_cache(heap);
  }
  if (should_continue()) parts_.residency.sweep(should_continue);
}

void DeviceAllocator::place_by_use(const JobTime& time, bool observe,
                                   ShouldContinue should_continue) {
  const Arena::Lock locked(arena());
  if (parts_.residency.notice_that_job_fits(time)) {
    parts_.pending.collect();
    for (Heap& heap : arena().heaps) {
      parts_.reclaimer.release_surplus_if_idle(heap, {}, should_continue);
    }
    parts_.residency.promote(should_continue);
  }
  parts_.residency.recall_evicted_pages(time);
  parts_.residency.place_by_use(time.now, observe, should_continue);
}

DeviceAllocator::Shortfall DeviceAllocator::shortfall() {
  const Arena::Lock locked(arena());
  const Budget& budget = parts_.budget;
  return {budget.wants_movable_memory() && (budget.has_ever_spilled() || budget.has_neighbours()),
          budget.spilled(), budget.room(budget.fixed_headroom(), budget.idle()),
          budget.usable_bytes()};
}

bool DeviceAllocator::wait_for_work(std::chrono::seconds longest) {
  const auto deadline = std::chrono::steady_clock::now() + longest;
  const Arena::Lock locked(arena());
  for (Heap& heap : arena().heaps) {
    const bool has_ended = arena().unlocked([&] {
      const auto new_fence = [&] { return heap.backends.context.fence(heap.lifetime); };
      const std::unique_ptr<Fence> fence = new_fence();
      // After a kernel's fault the fence never passes, and no further one can be set.
      for (unsigned polls = 1; fence != nullptr && !fence->passed(); ++polls) {
        if (polls % 500 == 0 && new_fence() == nullptr) break;
        if (std::chrono::steady_clock::now() > deadline) return false;
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
      return true;
    });
    if (!has_ended) return false;
  }
  return true;
}

void DeviceAllocator::follow(const Planner& planner, ShouldContinue should_continue) {
  const Arena::Lock locked(arena());
  parts_.residency.follow(planner, should_continue);
}

bool DeviceAllocator::advance_moves(ShouldContinue should_continue) {
  const Arena::Lock locked(arena());
  return parts_.residency.advance(should_continue);
}

void DeviceAllocator::set_limit(size_t bytes) {
  const Arena::Lock locked(arena());
  parts_.budget.set_device_limit(bytes);
  parts_.residency.resume_promotions();
  parts_.residency.retry_limit();
  is_limit_settled_ = false;
}

DeviceAllocator::LimitState DeviceAllocator::limit_state() {
  const Arena::Lock locked(arena());
  const Budget& budget = parts_.budget;
  return {budget.on_device(), budget.movable_device_bytes(),
          budget.share(),     parts_.residency.is_limit_due(),
          is_limit_settled_,  parts_.sharing.is_idle_beside_others()};
}

void DeviceAllocator::work_towards_limit() {
  const Arena::Lock locked(arena());
  Budget& budget = parts_.budget;
  if (budget.beyond_limit() > 0) {
    parts_.pending.collect();
    budget.trim_program_pools();
  }
  if (budget.beyond_limit() > 0 && budget.idle() > 0) {
    // On a GPU that a neighbour keeps busy, a new fence may be slow to pass although this job has
    // no work there.
    const bool can_wait = parts_.sharing.is_idle_beside_others() || parts_.reclaimer.is_gpu_idle();
    can_wait ? void(parts_.reclaimer.release_idle(budget.beyond_limit()))
             : parts_.reclaimer.release_idle_at_once();
  }
  parts_.residency.demote_towards_limit();
  is_limit_settled_ |= !parts_.residency.is_limit_due();
  parts_.sharing.announce_changes(true);
  if (budget.beyond_limit() == 0) parts_.residency.promote();
}

void DeviceAllocator::join(Neighbourhood& neighbourhood) {
  const Arena::Lock locked(arena());
  parts_.sharing.join(neighbourhood);
}

ShareFigures DeviceAllocator::share_figures() {
  const Arena::Lock locked(arena());
  return parts_.sharing.figures();
}

void DeviceAllocator::review_share(size_t framework_cache, ShouldContinue should_continue) {
  const Arena::Lock locked(arena());
  parts_.sharing.note_framework_cache(framework_cache);
  if (!should_continue()) return;
  parts_.sharing.watch_queued_work();
  parts_.sharing.review();
  const Heap* heap = arena().live_heap();
  if (parts_.budget.has_neighbours() && heap != nullptr && parts_.residency.may_promote(*heap)) {
    parts_.residency.promote(should_continue);
  }
}

void DeviceAllocator::release_cache_if_unused(ShouldContinue should_continue) {
  const Arena::Lock locked(arena());
  if (!parts_.reclaimer.has_program_paused()) return;
  for (Heap& heap : arena().heaps) {
    if (should_continue()) parts_.pending.collect_deferred(heap);
  }
  parts_.reclaimer.release_unused_cache(should_continue);
}

Outcome DeviceAllocator::allocate_native(NativeSource& source, const NativeCall& call) {
  const Arena::Lock locked(arena());
  NativeRequest request(parts_, source, call);
  return run_slow_path(parts_, request);
}

Outcome DeviceAllocator::allocate_stream_ordered(StreamOrderedSource& source,
                                                 const NativeCall& call) {
  const Arena::Lock locked(arena());
  StreamOrderedRequest request(parts_, source, call);
  return run_slow_path(parts_, request);
}

void DeviceAllocator::count(NativeBlock& block) {
  const Arena::Lock locked(arena());
  arena().stats.prepare(block.site);
  arena().stats.allocated(block);
  parts_.budget.add(block);
}

void DeviceAllocator::discount(const NativeBlock& block, bool leaked) {
  const Arena::Lock locked(arena());
  if (leaked) arena().stats.leaked(block.site, block.bytes);
  arena().stats.freed(block);
  parts_.budget.remove(block);
}

void DeviceAllocator::attribute(Address address, SiteId site) noexcept try {
  const Arena::Lock locked(arena());
  for (Heap& heap : arena().heaps) {
    Block* block = heap.blocks.find(address);
    if (block == nullptr || block->state != Block::State::live) continue;
    arena().stats.attribute(block->requested(), site);
    block->site = site;
    return;
  }
} catch (const std::exception&) {
  // The request has succeeded, and the program must get its block.
}

void DeviceAllocator::attribute(NativeBlock& block, SiteId site) noexcept try {
  const Arena::Lock locked(arena());
  arena().stats.attribute(block.bytes, site);
  block.site = site;
} catch (const std::exception&) {
  // The request has succeeded, and the program must get its block.
}

size_t DeviceAllocator::bytes_in_use() {
  const Arena::Lock locked(arena());
  return arena().stats.bytes_in_use();
}

bool DeviceAllocator::is_short_only_by_stranding(size_t request) {
  const Arena::Lock locked(arena());
  return arena().stats.has_pooled_memory() && request <= sizing::largest_request &&
         parts_.budget.would_fit_unpooled(request);
}

DeviceUsage DeviceAllocator::totals() {
  DeviceUsage usage;
  const Arena::Lock locked(arena());
  arena().stats.describe_totals(usage);
  usage.is_busy = parts_.sharing.is_busy();
  parts_.budget.describe(usage);
  return usage;
}

DeviceUsage DeviceAllocator::usage(std::uint64_t wanted_account) {
  DeviceUsage usage;
  const Arena::Lock locked(arena());
  const Occupancy& use = arena().occupancy;
  arena().stats.describe(usage, use.busy.now, use.live.now, wanted_account);
  parts_.budget.describe(usage);
  parts_.residency.describe(usage);
  return usage;
}

}  // namespace spillway
