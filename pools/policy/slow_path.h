// What happens to a request that the cache can't serve: a list of steps, from the cheapest to the
// last resort. docs/spilling.md gives the reasons for their order.
#pragma once

#include "pools/policy/grower.h"
#include "pools/policy/pending_frees.h"

namespace spillway {

/// One device's policies, each of which uses only those before it.
struct Policies {
  Policies(const AllocatorOptions& options, TraceSink* trace, ProgramPools* program_pools,
           UseSink* uses)
      : options(options), arena(trace, uses), budget(arena, this->options, program_pools) {}

  const AllocatorOptions options;
  Arena arena;
  Budget budget;
  Migrator migrator{arena, budget, options.placement};
  Grower grower{arena, budget, migrator};
  Reclaimer reclaimer{arena, budget, migrator, options};
  PendingFrees pending{arena, budget, reclaimer, options};
};

/// For one request. Each step returns true if it has served the request or failed it for good.
class SlowPath {
 public:
  SlowPath(Policies& device, const Request& request)
      : device_(device),
        arena_(device.arena),
        budget_(device.budget),
        heap_(request.heap),
        account_(request.account),
        requested_(request.bytes),
        bytes_(request.bytes),
        options_(request.options) {}

  Outcome run() ARENA_LOCKED;

  /// For a stream-ordered request that its own pool can't serve: see native_path.h. It waits for
  /// the program's work only where it would otherwise refuse.
  Outcome stand_in_on_host() ARENA_LOCKED;

  /// Under SPILLWAY_PLACEMENT=use, the pools serve such a request first. This never waits either.
  Outcome stand_in_from_pools() ARENA_LOCKED;

 private:
  bool allocate_or_spill() ARENA_LOCKED;
  bool allocate_resident() ARENA_LOCKED;

  bool retry_from_cache() ARENA_LOCKED;
  bool reserve_initial_size() ARENA_LOCKED;
  bool keep_room_for_modules() ARENA_LOCKED;
  bool release_surplus_and_grow() ARENA_LOCKED;
  bool is_forbidden_by_capture() ARENA_LOCKED;
  bool grow_after_trimming() ARENA_LOCKED;
  bool scavenge() ARENA_LOCKED;
  bool use_headroom() ARENA_LOCKED;
  bool refuse_first() ARENA_LOCKED;
  bool demote_and_grow(Headroom headroom) ARENA_LOCKED;
  bool spill(Headroom headroom) ARENA_LOCKED;
  bool give_up_headroom() ARENA_LOCKED;

  bool grow(Route route, std::optional<Headroom> headroom) ARENA_LOCKED;
  bool grow_by_the_least(Headroom headroom) ARENA_LOCKED;
  bool add_movable_segment(size_t device_bytes, bool evictable) ARENA_LOCKED;
  bool serve(auto take) ARENA_LOCKED;
  bool serve_at(Pool& pool, Address start) ARENA_LOCKED;
  bool serve_from_spilled() ARENA_LOCKED;
  bool reuse_in_stream_or(auto find_new_block) ARENA_LOCKED;
  bool serve_from_idle_spill() ARENA_LOCKED;
  size_t largest_block() const ARENA_LOCKED;

  /// Returns whether any segment has been released since the budget last asked the driver.
  bool trim(size_t wanted) ARENA_LOCKED;
  size_t lacking(Headroom headroom = Headroom::normal) const ARENA_LOCKED;
  size_t in_granules() const noexcept { return round_up(bytes_, sizing::granule); }

  /// Running out of memory leads to the next step. Any other error ends the request.
  bool failed(Status status) noexcept;

  Policies& device_;
  Arena& arena_;
  Budget& budget_;
  Heap& heap_;
  Account& account_;
  size_t requested_;
  size_t bytes_;  ///< The size of block to look for. It exceeds `requested_` only for a stand-in.
  AllocOptions options_;
  Route route_;
  std::uint64_t releases_seen_ = 0;
  Outcome outcome_;
};

}  // namespace spillway
