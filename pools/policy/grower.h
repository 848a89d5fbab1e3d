// Gets new segments for a pool from its backend, within the device's budget.
#pragma once

#include "pools/residency/residency.h"

namespace spillway {

/// New segments are added to the heap as idle. On success, `GrowthPlan::block` is the address at
/// which the caller can take the request's block.
class Grower {
 public:
  Grower(Arena& arena, Budget& budget, Residency& residency)
      : arena_(arena), budget_(budget), residency_(residency) {}

  /// Grows the route's pool for a request, and leaves `headroom` bytes of the device free. Returns
  /// `out_of_memory` if either the budget or the driver refuses. Without `headroom`, the budget is
  /// skipped, unless the memory is movable or its backend has its own cache.
  Status grow(Heap& heap, Route route, size_t request, std::optional<size_t> headroom,
              GrowthPlan& plan, const AllocOptions& options = {}) ARENA_LOCKED;

  /// Carries out a plan that the caller has made and checked against the budget. `reserved` bytes
  /// of the device are set aside during the driver call.
  Status acquire(Heap& heap, Pool& pool, GrowthPlan& plan, size_t reserved) ARENA_LOCKED;

 private:
  Status reserve_addresses(Heap& heap, Pool& pool, size_t bytes) ARENA_LOCKED;
  bool admits(Heap& heap, size_t bytes, size_t headroom) ARENA_LOCKED;

  Arena& arena_;
  Budget& budget_;
  Residency& residency_;
};

}  // namespace spillway
