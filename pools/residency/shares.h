// How jobs under SPILLWAY_SHARE=on divide a device. Each job publishes its figures, and works out
// its own share from everybody's with the pure functions here, so no job has to decide for others.
//
// Busy jobs get max-min fair shares: a job that wants less than an equal part gets all that it
// wants, and the others divide the rest equally. Idle jobs keep what the busy ones leave.
#pragma once

#include <span>

#include "pools/base/sizes.h"

namespace spillway {

/// What a job publishes about one device, in bytes.
struct ShareFigures {
  size_t held = 0;       ///< Its memory on the device.
  size_t fixed = 0;      ///< The part of `held` that can't move to the host.
  size_t wanted = 0;     ///< What it would hold if it were alone.
  size_t leftovers = 0;  ///< The most that the driver may be keeping for its managed pages.
  size_t unshared = 0;   ///< Its estimate of what lies outside all sharing jobs' figures.
  bool is_busy = false;
  bool is_waiting = false;  ///< One of its requests is waiting for room.

  bool operator==(const ShareFigures&) const = default;
};

/// What the jobs can divide, in bytes.
struct SharedRoom {
  size_t total = 0;

  /// The automatic headroom. It is left free only if the jobs want more than `total` together.
  size_t headroom = 0;
};

/// Returns how much job number `own` could have if it were busy and wanted the whole device.
size_t entitlement_of(std::span<const ShareFigures> jobs, size_t own, SharedRoom room);

/// Returns the most that job number `own` should hold now, or `unlimited` if no other job needs it
/// to hold back.
size_t share_of(std::span<const ShareFigures> jobs, size_t own, SharedRoom room);

/// Estimates the unshared bytes: those of contexts, modules and programs that don't share.
///
/// They are what remains of the driver's figure beside the jobs' own figures. But the driver also
/// counts leftovers of unknown size, and a neighbour's figures arrive a little late. So each
/// reading gives only bounds, and the estimate changes only where two readings agree.
class UnsharedEstimate {
 public:
  struct Reading {
    size_t used = 0;  ///< The driver's figure.
    size_t held = 0;  ///< By all sharing jobs together, as is `leftovers`.
    size_t leftovers = 0;

    /// False while the device is full or memory is moving. Some of `held` may then be missing from
    /// `used`.
    bool counts_all_held = false;

    /// The most by which this job's own demotions can have lowered `used` since the last reading.
    size_t demoted = 0;

    size_t least() const noexcept { return saturating_sub(used, held + leftovers); }
    size_t most() const noexcept {
      return counts_all_held ? saturating_sub(used, held) : unlimited;
    }
  };

  size_t bytes() const noexcept { return bytes_; }

  /// Starts again from `guess`, as far as the reading allows it.
  void restart(size_t guess, const Reading& reading) noexcept;

  /// A fall in the driver's figure that is within `noise` may be a neighbour's, and is ignored.
  void update(const Reading& reading, size_t noise) noexcept;

 private:
  size_t bytes_ = 0;
  Reading last_;
};

}  // namespace spillway
