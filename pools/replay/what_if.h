// What the pools would do with a recorded run, on a device that is only a number.
#pragma once

#include <span>

#include "pools/core/options.h"
#include "pools/core/sizing.h"

namespace spillway {

/// A slot holds one live block at a time. Slots are numbered from 0, with no gaps.
struct Step {
  std::uint64_t slot;
  std::uint64_t bytes;  ///< Up to `sizing::largest_request`. 0 frees the slot's block.
};

struct WhatIf {
  bool fits = false;  ///< Nothing would spill. The next two mean nothing without that.
  size_t peak_held = 0;
  std::uint64_t driver_allocs = 0;
  size_t peak_spilled = 0;
};

/// The device could spill, has no other user, and is never busy. Unless `may_spill`, the run ends
/// at its first spill.
WhatIf what_if(std::span<const Step> steps, const AllocatorOptions& options, bool may_spill);

}  // namespace spillway
