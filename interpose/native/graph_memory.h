// The memory that the driver holds for graphs' allocation nodes. It takes that at a launch, shares
// it among graphs and keeps it until it is trimmed, so each device's is counted as one block.
#pragma once

#include <map>

#include "interpose/driver/driver.h"
#include "interpose/native/counted_block.h"

namespace spillway {

class GraphMemory {
 public:
  /// Until a graph has such a node, a launch costs no further call.
  void note_allocation_node() noexcept { any_nodes_ = true; }
  bool any_nodes() const noexcept { return any_nodes_; }

  /// For after a launch, an upload or a trim. `new_block` gives its stream and site.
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
