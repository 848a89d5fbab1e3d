// What happens to a request that can't be served at once: one list of steps for every family of
// calls, from the cheapest to the last resort. docs/spilling.md gives the reasons for their order.
#pragma once

#include "pools/policy/policies.h"

namespace spillway {

/// One request, as the slow path sees it. Each family of calls has an adapter, which knows how that
/// family gets its memory: `PooledRequest` for `cuMemAlloc`, `StreamOrderedRequest` for
/// `cuMemAllocAsync`, and `NativeRequest` for `cuMemCreate` and arrays.
///
/// Each step returns true if it has ended the request: it has served it, or the driver has given an
/// error other than a lack of memory. False leads to the next step.
class SlowRequest {
 public:
  SlowRequest(Account& account, size_t bytes, const AllocOptions& options)
      : account(account), bytes(bytes), options(options) {}
  virtual ~SlowRequest() = default;

  /// The first attempt, which gives nothing up and waits for nothing.
  virtual bool allocate_as_usual() ARENA_LOCKED = 0;

  /// Gives cached memory back to the driver, and tries again.
  virtual bool reclaim_and_allocate() ARENA_LOCKED = 0;

  /// For a family whose usual attempt keeps out of the automatic headroom although it needn't yet.
  virtual bool allocate_in_headroom() ARENA_LOCKED { return false; }

  /// Allocates wholly on the device, and leaves that much headroom free.
  virtual bool allocate_on_device(Headroom headroom) ARENA_LOCKED = 0;

  /// Puts what doesn't fit beside that headroom on the host. Otherwise it says why in the outcome.
  virtual bool spill(Headroom headroom) ARENA_LOCKED = 0;

  /// Asks the driver what is free now. Returns true if that has failed the request.
  virtual bool observe() ARENA_LOCKED = 0;

  /// False once it is known that `spill` can't succeed.
  virtual bool may_spill() const noexcept ARENA_LOCKED = 0;

  /// Such a request may have other memory demoted, and may take a headroom that the user has set.
  virtual bool must_stay_on_device() const noexcept ARENA_LOCKED = 0;

  /// Whether other memory may still be able to go to the host after `spill` has failed.
  virtual bool may_demote_after_failed_spill() const noexcept ARENA_LOCKED { return may_spill(); }

  /// How much more of the device the request takes than the process holds already.
  virtual size_t cost(size_t /*headroom*/) const noexcept ARENA_LOCKED { return in_granules(); }

  size_t in_granules() const noexcept { return round_up(bytes, sizing::granule); }

  Account& account;
  const size_t bytes;
  const AllocOptions options;
  Outcome outcome;
};

/// Takes the request through the steps until one ends it, and counts it as refused if none does.
Outcome run_slow_path(Policies& device, SlowRequest& request) ARENA_LOCKED;

}  // namespace spillway
