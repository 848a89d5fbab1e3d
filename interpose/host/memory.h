// How much memory the host has for this process.
#pragma once

#include <string>

#include "pools/sizes.h"

namespace spillway {

struct HostMemory {
  size_t total = 0;
  size_t available = 0;

  /// The CPUs' memory, or the tightest cgroup's where that is less. `root` holds /proc and /sys.
  static HostMemory read(const std::string& root = "");
};

/// How much of a mapped, page-aligned range is not yet backed by memory.
size_t untouched_bytes(Address base, size_t size);

}  // namespace spillway
