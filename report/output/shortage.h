// A device's figures at a moment when it had no room for a request. The library only records them.
// The `spillway` command diagnoses the cause, because that needs the history of the whole run.
#pragma once

#include <optional>
#include <string>

#include "pools/core/options.h"
#include "pools/stats/usage.h"

namespace spillway {

/// A request that the device had no room for.
struct OomEvent {
  size_t request = 0;  ///< The bytes requested, or 0 if the call doesn't give a size.
  size_t spilled = 0;  ///< The bytes placed on the host, or 0 if the request was refused.
};

/// The device's figures just before the request, in bytes unless noted. A report lists them as an
/// event's `figures`, which docs/reports.md defines.
struct Shortage {
  /// `usage` must have been taken just after the request. If the request spilled, its own bytes are
  /// subtracted again.
  static Shortage of(const OomEvent& oom, const DeviceUsage& usage,
                     const std::optional<TensorUsage>& tensors, const AllocatorOptions& options);

  /// Returns the main figures as part of a sentence, for stderr and for an event's `explanation`.
  std::string in_words() const;

  size_t request = 0;
  size_t live = 0;
  size_t spilled = 0;
  size_t cached = 0;            ///< Idle memory that could go back to the driver.
  size_t stranded = 0;          ///< Free gaps in segments that also hold live blocks.
  size_t padding = 0;           ///< What rounding added to the sizes of live blocks.
  size_t padding_in_modes = 0;  ///< The part of `padding` in persistent and dedicated segments.
  size_t outside = 0;           ///< Held by other processes, contexts and modules.
  size_t limit = 0;             ///< The device's size if no limit is set.
  size_t headroom = 0;          ///< 0 unless the user has set a headroom.
  size_t tensors = 0;
  size_t beside_tensors = 0;  ///< What PyTorch's cache held beyond its live tensors.
  size_t slices = 0;          ///< The number of live blocks in the adaptive pool.

  /// Whether the request would have fitted if the pools had stranded nothing. The caller of `of`
  /// sets this.
  bool fits_without_pools = false;
};

}  // namespace spillway
