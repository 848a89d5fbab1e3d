// Tries a spill tier before it is trusted. A program passes a spilled pointer to any call that
// takes device memory, and some drivers refuse some of those calls for memory on the host.
#pragma once

#include <string>

#include "interpose/spill/spill_tier.h"

namespace spillway {

struct ProbeResult {
  CUresult result = CUDA_SUCCESS;
  std::string failure;  ///< Which call failed and how. Empty if the tier works.
};

/// Runs every typed set and copy on a little of the tier's memory, in the current context, and
/// checks the bytes. It needs the relaxed capture mode. During a capture, or where it must not
/// wait for the device, it runs only the calls that take a stream. A process that `has_limit`
/// has reached it by now, so the probe then takes no device memory.
ProbeResult probe_tier(const SpillTier& tier, CUdevice device, bool may_wait, bool has_limit);

}  // namespace spillway
