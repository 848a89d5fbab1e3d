// Gets new segments for a pool from its backend, within the budget.
#pragma once

#include "pools/residency/residency.h"

namespace spillway {

/// New segments arrive idle. On success the plan's `block` says where the request can go.
class Grower {
 public:
  Grower(Arena& arena, Budget& budget, Residency& residency)
      : arena_(arena), budget_(budget), residency_(residency) {}

  /// Out of memory too if the budget doesn't admit it. Without `headroom` the budget isn't asked.
  Status grow(Heap& heap, Route route, size_t request, std::optional<size_t> headroom,
              GrowthPlan& plan, const AllocOptions& options = {}) ARENA_LOCKED;

  /// For a plan that the caller has made, and whose `reserved` bytes it knows to be there.
  Status acquire(Heap& heap, Pool& pool, GrowthPlan& plan, size_t reserved) ARENA_LOCKED;

 private:
  Status reserve_addresses(Heap& heap, Pool& pool, size_t bytes) ARENA_LOCKED;
  bool admits(Heap& heap, size_t bytes, size_t headroom) ARENA_LOCKED;

  Arena& arena_;
  Budget& budget_;
  Residency& residency_;
};

}  // namespace spillway
