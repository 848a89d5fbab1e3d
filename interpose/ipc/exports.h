// The IPC handles that this process has given out for its blocks.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "interpose/ipc/records.h"
#include "pools/allocator.h"

namespace spillway {

class Exports {
 public:
  /// The same for as long as the block lives, and never that of another block.
  CUresult handle_for(Allocator& allocator, const Location& block, CUipcMemHandle& handle);

  /// Withdraws the handle of a block at `address` that has been freed.
  void prune(Address address) {
    if (any_.load(std::memory_order_acquire)) [[unlikely]] {
      prune_between(address, address);
    }
  }
  void prune_all() { prune_between(0, unlimited); }

 private:
  struct Export {
    Allocator* allocator;
    std::uint64_t block_id;
    CUipcMemHandle handle;
  };

  void prune_between(Address first, Address last);

  std::atomic<bool> any_{false};
  SpinLock lock_;
  std::multimap<Address, Export> exports_;  ///< A freed block's may linger beside its successor's.
  SliceRecords records_;
};

}  // namespace spillway
