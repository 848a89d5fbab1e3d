// The facts of a moment at which a device had no room. Why it had none is for the `spillway`
// command to say, as that takes the whole run.
#pragma once

#include <optional>
#include <string>

#include "pools/core/options.h"
#include "pools/stats/usage.h"

namespace spillway {

/// A request that the device had no room for.
struct OomEvent {
  size_t request = 0;  ///< 0 if the call doesn't say.
  size_t spilled = 0;  ///< What it placed on the host. 0 if it was refused.
};

/// Bytes, as they were just before the request. docs/reports.md defines each.
struct Shortage {
  /// `usage` is from just after the request.
  static Shortage of(const OomEvent& oom, const DeviceUsage& usage,
                     const std::optional<TensorUsage>& tensors, const AllocatorOptions& options);

  /// The main figures as a clause, for stderr.
  std::string in_words() const;

  size_t request = 0;
  size_t live = 0;
  size_t spilled = 0;
  size_t cached = 0;
  size_t stranded = 0;
  size_t padding = 0;
  size_t padding_in_modes = 0;  ///< The part of `padding` in persistent and dedicated pages.
  size_t outside = 0;
  size_t limit = 0;     ///< The device's size if there is none.
  size_t headroom = 0;  ///< Only one that the user has set.
  size_t tensors = 0;
  size_t beside_tensors = 0;  ///< What PyTorch's cache held beyond its live tensors.
  size_t slices = 0;          ///< The number of live blocks in the adaptive pool.
  bool fits_without_pools = false;
};

}  // namespace spillway
