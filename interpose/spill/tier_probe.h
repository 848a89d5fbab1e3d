// Tests a spill tier before Spillway relies on it. A program may pass a spilled pointer to any call
// that takes device memory, and some drivers refuse some of those calls for memory on the host.
#pragma once

#include <string>

#include "interpose/spill/spill_tier.h"

namespace spillway {

struct ProbeResult {
  CUresult result = CUDA_SUCCESS;
  std::string failure;  ///< Which call failed and how. Empty if the tier works.
};

/// Runs each kind of `cuMemset` and `cuMemcpy` on a little of the tier's memory, in the current
/// context, and checks the resulting bytes. The caller must be in the relaxed capture mode.
///
/// During a capture, or without `may_wait`, only the calls that take a stream are tried.
/// `has_limit` says that the process has a device limit. It has reached that limit by the time of a
/// spill, so the probe then allocates no device memory.
ProbeResult probe_tier(const SpillTier& tier, CUdevice device, bool may_wait, bool has_limit);

}  // namespace spillway
