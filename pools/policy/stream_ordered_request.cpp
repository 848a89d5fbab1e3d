#include "pools/policy/stream_ordered_request.h"

#include "pools/policy/pooled_request.h"

namespace spillway {

bool StreamOrderedRequest::stand_in(auto serve) {
  Heap& heap = *heap_->stand_ins;
  // These options would lead to plain memory, which ends with its context. A stand-in must not.
  AllocOptions allowed = options;
  allowed.mode = Mode::automatic;
  allowed.unpooled &= bytes > sizing::largest_small;
  PooledRequest request(device_, {heap, account, bytes, allowed});
  serve(request);
  request.outcome.demoted = outcome.demoted;
  if (request.outcome.why_not_spilled.empty()) {
    request.outcome.why_not_spilled = std::move(outcome.why_not_spilled);
  }
  outcome = std::move(request.outcome);
  Block* block = outcome.status == Status::ok ? heap.blocks.find(outcome.address) : nullptr;
  if (block != nullptr) arena_.stats.mark_stream_ordered(*block);
  return outcome.status == Status::ok;
}

/// Asking the driver what is free costs more than a request that a cache serves, so such a request
/// skips it. A process that is beyond its limit always asks, as the pool may have shrunk unseen and
/// must not grow back.
bool StreamOrderedRequest::allocate_as_usual() {
  if (!prefers_stand_in() && (pool_.reusable() < bytes || budget_.beyond_limit() > 0)) observe();
  return allocate_on_device(Headroom::required);
}

bool StreamOrderedRequest::allocate_on_device(Headroom kind) {
  if (!prefers_stand_in()) return NativeRequest::allocate_on_device(kind);
  return stand_in([](PooledRequest& request) ARENA_LOCKED { request.serve_async_from_pools(); });
}

bool StreamOrderedRequest::spill(Headroom kind) {
  if (!may_stand_in()) return NativeRequest::spill(kind);  // It only gives the reason.
  return stand_in([kind](PooledRequest& request) ARENA_LOCKED {
    kind == Headroom::none ? request.spill(kind) : request.serve_async_by_spilling();
  });
}

/// The usual way to release a segment waits for the GPU. A stream-ordered request does that only if
/// the GPU is idle, or if it would otherwise be refused.
void StreamOrderedRequest::release_idle_segments() {
  if (!may_spill()) return NativeRequest::release_idle_segments();
  device_.pending.collect();
  if (budget_.idle() == 0) return;
  if (!device_.reclaimer.is_gpu_idle()) return device_.reclaimer.release_idle_at_once();
  device_.reclaimer.release_idle(unlimited);
  budget_.wait_for_releases();
}

/// The pool may have grown where it was expected to use its cache.
bool StreamOrderedRequest::keep_allocation(size_t headroom, size_t tolerated) {
  block_.address = pool_.address();
  budget_.follow_program_pools();
  return budget_.excess(headroom) <= tolerated || !arena_.unlocked([this] { return pool_.undo(); });
}

/// A pool packs small blocks into what it holds, or else grows by one step. That step is tolerated
/// as long as the process isn't in the headroom already.
size_t StreamOrderedRequest::cost(size_t headroom) const noexcept {
  if (prefers_stand_in()) return in_granules();
  const size_t packed = budget_.excess(headroom) == 0 ? sizing::granule : 0;
  const size_t cached = std::max(pool_.reusable(), packed);
  return saturating_sub(bytes, std::min(cached, budget_.spare_in_program_pools()));
}

bool StreamOrderedRequest::prefers_stand_in() const noexcept {
  // After a spill the driver's pool is faster, but its memory couldn't yield to a neighbour.
  // Without pooling, a small request would take a whole granule of movable memory.
  return device_.options.placement == Placement::use &&
         (device_.options.shares || !budget_.has_ever_spilled()) && may_stand_in() &&
         (!heap_->stand_ins->pools.routed().empty() || bytes > sizing::largest_small);
}

}  // namespace spillway
