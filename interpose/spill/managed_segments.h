// Tracks one device's segments of managed memory, and estimates the "leftovers": device memory that
// the driver keeps for managed pages that have left the device or have yet to arrive.
//
// NVIDIA's driver frees nothing when a managed page moves. A page that has been on the host keeps
// its host memory until its segment is freed. A page that has left the device keeps its device
// memory until another request needs that memory, and `cuMemGetInfo` counts it as used meanwhile.
#pragma once

#include <atomic>
#include <map>
#include <set>

#include "interpose/driver/driver.h"
#include "pools/base/spin_lock.h"

namespace spillway {

class ManagedSegments {
 public:
  explicit ManagedSegments(CUdevice device);

  /// The caller of either function must hold `context_lifetimes`. A segment must be removed before
  /// it is freed. `remove` ignores an extent that was never added.
  void add(const Extent& extent);
  void remove(const Extent& extent) noexcept;

  /// Records a move that the driver has accepted. The segment must have been added.
  void moved(const Transfer& transfer) noexcept;

  /// Lets the device `peer` access every segment in place, including later ones. Otherwise the
  /// peer's first access to a page would move the page to the host, which is the segments'
  /// preferred location. The caller must hold `context_lifetimes`.
  void add_peer(CUdevice peer);

  /// Call this before any prefetch to the device, after which the driver may hold spare device
  /// memory. That is true of system-allocated memory under HMM as well as of managed memory.
  void note_prefetch_to_device() noexcept { spare_bytes_ = most_spare_bytes_; }

  /// See `SpillBackend::leftover_bytes`.
  size_t leftover_bytes() const noexcept { return spare_bytes_ + vacated_bytes_; }

 private:
  struct Segment {
    /// Tells this segment from an older one at the same address. A segment that was freed with its
    /// context may be removed only after a new segment has been given its address.
    std::uint64_t serial = 0;
    size_t size = 0;

    /// Device memory that the segment's pages have left and not returned to.
    size_t vacated_bytes = 0;
  };

  const size_t most_spare_bytes_;
  std::atomic<size_t> spare_bytes_{0};
  std::atomic<size_t> vacated_bytes_{0};

  Mutex mutex_;
  std::map<Address, Segment> segments_ GUARDED_BY(mutex_);
  std::set<CUdevice> peers_ GUARDED_BY(mutex_);
};

}  // namespace spillway
