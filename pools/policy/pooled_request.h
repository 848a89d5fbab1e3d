// The slow path's adapter for `cuMemAlloc`: a request that gets a block in one of Spillway's
// segments. Stream-ordered requests use it too, for their stand-ins.
#pragma once

#include "pools/policy/slow_path.h"

namespace spillway {

/// Its private steps return true if they have ended the request, as those of `SlowRequest` do.
class PooledRequest final : public SlowRequest {
 public:
  PooledRequest(Policies& device, const Request& request) ARENA_LOCKED
      : SlowRequest(request.account, request.bytes, options_for(device.budget, request)),
        device_(device),
        arena_(device.arena),
        budget_(device.budget),
        heap_(request.heap),
        block_size_(request.bytes) {}

  bool allocate_as_usual() override ARENA_LOCKED;
  bool reclaim_and_allocate() override ARENA_LOCKED;
  bool allocate_in_headroom() override ARENA_LOCKED;
  bool allocate_on_device(Headroom headroom) override ARENA_LOCKED;
  bool spill(Headroom headroom) override ARENA_LOCKED;
  bool observe() override ARENA_LOCKED { return failed(budget_.observe(heap_)); }

  bool may_spill() const noexcept override {
    return !options.resident && heap_.backends.spill.may_spill();
  }
  bool must_stay_on_device() const noexcept override { return options.resident; }

  /// A demotion needs the same kind of host memory as the spill that has just failed.
  bool may_demote_after_failed_spill() const noexcept override { return false; }

  /// Serves a stream-ordered request from the pools, on the device. It never waits for the GPU.
  bool serve_async_from_pools() ARENA_LOCKED;

  /// Serves a stream-ordered request by a spill. It waits for the program's work only where it
  /// would otherwise fail.
  bool serve_async_by_spilling() ARENA_LOCKED;

 private:
  static AllocOptions options_for(const Budget& budget, const Request& request) ARENA_LOCKED;

  bool retry_from_cache() ARENA_LOCKED;
  bool reserve_initial_size() ARENA_LOCKED;
  bool keep_room_for_modules() ARENA_LOCKED;
  bool release_surplus_and_grow() ARENA_LOCKED;
  bool is_forbidden_by_capture() ARENA_LOCKED;
  bool release_idle_and_grow() ARENA_LOCKED;
  bool grow_into_headroom() ARENA_LOCKED;

  /// Looks for a gap in any pool, including those that the request wouldn't usually go to.
  bool scavenge() ARENA_LOCKED;

  /// Adds a segment to the route's pool. Without `headroom` the budget isn't asked.
  bool grow(Route route, std::optional<Headroom> headroom) ARENA_LOCKED;
  bool grow_by_the_least(Headroom headroom) ARENA_LOCKED;
  bool add_movable_segment(size_t device_bytes, bool evictable) ARENA_LOCKED;

  /// Serves the request with the block that `take()` returns, unless that is null.
  bool serve(auto take) ARENA_LOCKED;
  bool serve_at(Pool& pool, Address start) ARENA_LOCKED;
  bool serve_from_spilled() ARENA_LOCKED;
  bool serve_from_idle_spill() ARENA_LOCKED;
  bool reuse_in_stream_or(bool must_suit_well, auto find_new_block) ARENA_LOCKED;

  /// Returns whether any segment has been released since the budget last asked the driver.
  bool release_idle(size_t wanted) ARENA_LOCKED;
  size_t segment_size() const noexcept { return round_up(block_size_, sizing::granule); }

  /// Whether `status` ends the request. Running out of memory doesn't, as it leads to the next
  /// step.
  bool failed(Status status) noexcept;

  Policies& device_;
  Arena& arena_;
  Budget& budget_;
  Heap& heap_;
  size_t block_size_;  ///< The size of block to look for. It exceeds `bytes` only for a stand-in.
  Route route_;
  std::uint64_t releases_seen_ = 0;
};

}  // namespace spillway
