// The parts of one device's allocator. Each part uses only those that are listed before it.
#pragma once

#include "pools/policy/grower.h"
#include "pools/policy/pending_frees.h"
#include "pools/residency/sharing.h"

namespace spillway {

struct Policies {
  Policies(const AllocatorOptions& options, TraceSink* trace, ProgramPools* program_pools,
           UseTracker* uses)
      : options(options),
        arena(trace),
        budget(arena, this->options, program_pools, uses != nullptr ? &uses->log : nullptr),
        residency(arena, budget, options.placement, uses) {}

  const AllocatorOptions
      options;  ///< Its `limit` is the first one. The budget has the current one.
  Arena arena;
  Budget budget;
  Residency residency;
  Sharing sharing{arena, budget, residency, options};
  Grower grower{arena, budget, residency};
  Reclaimer reclaimer{arena, budget, residency, options};
  PendingFrees pending{arena, budget, reclaimer, options};
};

}  // namespace spillway
