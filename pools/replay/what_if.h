// Replays a recorded run through the real allocator on a model of a device, for `spillway replay`.
// The result shows how the run would fare with another pool or another size of device.
#pragma once

#include <span>

#include "pools/core/options.h"
#include "pools/core/sizing.h"

namespace spillway {

/// One allocation or free of the recorded run. A slot names a block, and holds one live block at a
/// time. Slots are numbered from 0, with no gaps.
struct Step {
  std::uint64_t slot;
  std::uint64_t bytes;  ///< Up to `sizing::largest_request`. 0 frees the slot's block.
};

struct WhatIf {
  bool fits = false;  ///< Nothing would spill. The next two fields are meaningful only then.
  size_t peak_held = 0;
  std::uint64_t driver_allocs = 0;
  size_t peak_spilled = 0;
};

/// Replays `steps` on a device that can spill, has no other user, and is never busy. Without
/// `may_spill` the replay stops at the first spill. A replay that stops early returns a default
/// `WhatIf`.
WhatIf what_if(std::span<const Step> steps, const AllocatorOptions& options, bool may_spill);

}  // namespace spillway
