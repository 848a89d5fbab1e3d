// Counts the memory that the driver holds for the allocation nodes of CUDA graphs. The driver takes
// that memory when a graph is launched, shares it among graphs, and keeps it until
// `cuDeviceGraphMemTrim`. So all of a device's graph memory is counted as one block.
#pragma once

#include <map>

#include "interpose/driver/driver.h"
#include "interpose/native/counted_block.h"

namespace spillway {

class GraphMemory {
 public:
  /// Records that some graph has an allocation node. Until then the launch hooks don't call
  /// `follow`, which saves a driver call for each launch.
  void note_allocation_node() noexcept { any_nodes_ = true; }
  bool any_nodes() const noexcept { return any_nodes_; }

  /// Updates the device's block to the size that the driver reports. Call this after a graph
  /// launch, an upload or a trim. `new_block(bytes)` returns the `NativeBlock` to count, with its
  /// account and call site.
  void follow(CUdevice device, DeviceAllocator& allocator, auto new_block) {
    const LockGuard locked(mutex_);
    cuuint64_t bytes = 0;
    if (retry_once(driver().cuDeviceGetGraphMemAttribute, device,
                   CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &bytes) != CUDA_SUCCESS) {
      return;
    }
    CountedBlock& counted = devices_[device];
    if (bytes == counted.block().bytes) return;
    counted = {};
    if (bytes > 0) counted = CountedBlock::count(allocator, new_block(bytes));
  }

 private:
  std::atomic<bool> any_nodes_{false};
  Mutex mutex_;
  std::map<CUdevice, CountedBlock> devices_ GUARDED_BY(mutex_);
};

}  // namespace spillway
