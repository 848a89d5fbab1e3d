// Why a device ran short, in words. docs/leaks.md gives the rules.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "pools/core/options.h"
#include "pools/stats/growth.h"

namespace spillway {

/// A request that the device had no room for.
struct OomEvent {
  size_t request = 0;  ///< 0 if the call doesn't say.
  size_t lacking = 0;  ///< 0 if it is unknown, or if there seemed to be room.
  size_t spilled = 0;  ///< What it placed on the host. 0 if it was refused.
  bool has_stacks = false;
  Growth growth;  ///< Of the tensors, if there are any.
  const TensorUsage* tensors = nullptr;
};

struct Diagnosis {
  std::string cause;               ///< leak, fragmentation, neighbour, size or unknown.
  std::string in_short;            ///< The cause in a few words.
  std::vector<std::string> lines;  ///< The figures, the cause, and what would help.
};

/// `usage` is from just after the request.
Diagnosis diagnose(const OomEvent& oom, const DeviceUsage& usage, const AllocatorOptions& options);

}  // namespace spillway
