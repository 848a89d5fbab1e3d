// Spilling for `cuMemCreate`: creates physical allocation handles in host memory
// (CU_MEM_LOCATION_TYPE_HOST_NUMA), and tests whether one device can use them.
#pragma once

#include <atomic>
#include <vector>

#include "interpose/driver/driver.h"
#include "interpose/settings/settings.h"

namespace spillway {

using Handle = CUmemGenericAllocationHandle;

/// A seam is an address at which a mapping of device memory meets a mapping of host memory. A
/// driver may fail to copy across a seam, so seams are tested apart from the handles themselves.
///
/// Such a test, or probe, runs in a private stream of the current context. The caller must have a
/// context of this device current, and be in the relaxed capture mode.
class HostHandles {
 public:
  HostHandles(CUdevice device, SpillChoice choice);

  /// Returns false once host handles are known not to work. Makes no driver call.
  bool may_work() const noexcept { return verdict_ != Verdict::fails; }

  /// Returns why host handles don't work, or an empty string. Probes them until there is a definite
  /// result. Without a current context, the probe can test only creating and mapping a handle.
  std::string obstacle(bool has_context);

  /// Creates a host handle with as many of the `wanted` properties as host memory supports. The
  /// driver takes a handle's memory from a single NUMA node, so this tries each node that the
  /// process may use, nearest first.
  CUresult create(Handle& handle, size_t bytes, const CUmemAllocationProp& wanted,
                  unsigned long long flags) const;

  /// Returns the allocation granularity that suits both host and device memory. When a request is
  /// split into a device handle and a host handle, both sizes are multiples of this.
  size_t granularity() const noexcept;

  /// Tests a seam by mapping a new host handle directly after `on_device`, a device handle of
  /// `bytes`. Does nothing if the result is already known. The test writes to `on_device` only if
  /// `is_empty` says that it holds none of the program's data.
  void probe_seams(Handle on_device, size_t bytes, bool is_empty);
  bool are_seams_untried() const noexcept { return seams_ == Verdict::untried; }
  bool do_seams_work() const noexcept { return seams_ == Verdict::works; }
  bool do_seams_fail() const noexcept { return seams_ == Verdict::fails; }

 private:
  enum class Verdict : std::uint8_t { untried, works, fails };

  /// Returns advice for the user, to append to the message about a failed probe.
  std::string hint() const;

  CUdevice device_;
  int nearest_node_ = 0;

  /// The NUMA nodes that the process may use, nearest to the device first.
  std::vector<int> nodes_;
  std::atomic<Verdict> verdict_{Verdict::untried};
  std::atomic<Verdict> seams_{Verdict::untried};
  Mutex mutex_;
  std::string obstacle_ GUARDED_BY(mutex_);
};

}  // namespace spillway
