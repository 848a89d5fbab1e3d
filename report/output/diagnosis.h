// Why a device ran short, in words. docs/finding-memory.md gives the rules.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "pools/core/options.h"
#include "pools/stats/usage.h"

namespace spillway {

/// By how much the least that was live has risen, if it has done so steadily up to the present.
struct Rise {
  size_t leaked() const noexcept { return is_slow ? bytes : 0; }

  size_t bytes = 0;
  unsigned percent_kept = 0;  ///< Of the bytes allocated meanwhile.

  /// Loading data, or a first pass through a model's layers, makes a steady rise too. But that
  /// keeps much of what it allocates, and is soon over.
  bool is_slow = false;
};

Rise steady_rise(std::span<const Sample> timeline);

/// A request that the device had no room for.
struct OomEvent {
  size_t request = 0;  ///< 0 if the call doesn't say.
  size_t lacking = 0;  ///< 0 if it is unknown, or if there seemed to be room.
  size_t spilled = 0;  ///< What it placed on the host. 0 if it was refused.
  bool has_stacks = false;
};

struct Diagnosis {
  std::string cause;               ///< leak, fragmentation, neighbour, size or unknown.
  std::vector<std::string> lines;  ///< The figures, the cause, and what would help.
};

/// `usage` is from just after the request.
Diagnosis diagnose(const OomEvent& oom, const DeviceUsage& usage, const AllocatorOptions& options);

}  // namespace spillway
