// One device's segments of managed memory, and the memory that the driver keeps for them.
//
// NVIDIA's driver frees nothing when a managed page moves. A page that has been on the host keeps
// its host memory until its segment is freed. One that has left the device keeps its device memory
// until another request needs that, and `cuMemGetInfo` counts it as used meanwhile.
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

  /// Both need `context_lifetimes`. A segment must be removed before it is freed.
  void add(const Extent& extent);
  void remove(const Extent& extent) noexcept;

  /// For a move that the driver has accepted, in a segment that has been added.
  void moved(const Transfer& transfer) noexcept;

  /// Lets another device read every segment where it lies. Its first access to a page would
  /// otherwise move the page to the host, which the segments prefer. Needs `context_lifetimes`.
  void add_peer(CUdevice peer);

  /// Comes before any prefetch to the device. HMM takes device memory as managed memory does.
  void note_prefetch_to_device() noexcept { spare_bytes_ = most_spare_bytes_; }

  /// See `SpillBackend::leftover_bytes`.
  size_t leftover_bytes() const noexcept { return spare_bytes_ + vacated_bytes_; }

 private:
  struct Segment {
    /// A segment that ended with its context may be removed after a new one has its address.
    std::uint64_t serial = 0;
    size_t size = 0;
    size_t vacated_bytes = 0;  ///< Device memory that its pages have left, and not come back to.
  };

  const size_t most_spare_bytes_;
  std::atomic<size_t> spare_bytes_{0};
  std::atomic<size_t> vacated_bytes_{0};

  Mutex mutex_;
  std::map<Address, Segment> segments_ GUARDED_BY(mutex_);
  std::set<CUdevice> peers_ GUARDED_BY(mutex_);
};

}  // namespace spillway
