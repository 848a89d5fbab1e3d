// The IPC handles that this process has given out for its blocks.
#pragma once

#include <atomic>
#include <map>

#include "interpose/ipc/records.h"
#include "pools/heap/inspect.h"

namespace spillway {

class Exports {
 public:
  /// The same for as long as the block lives, and never that of another block.
  CUresult handle_for(Arena& arena, const Location& block, CUipcMemHandle& handle);

  /// Withdraws the handle of a block at `address` that has been freed.
  void prune(Address address) {
    if (any_.load(std::memory_order_acquire)) [[unlikely]] {
      prune_between(address, address);
    }
  }
  void prune_all() { prune_between(0, unlimited); }

 private:
  struct Export {
    Arena* arena;
    std::uint64_t block_id;
    CUipcMemHandle handle;
  };

  void prune_between(Address first, Address last);

  std::atomic<bool> any_{false};
  SpinLock lock_;
  SliceRecords records_ GUARDED_BY(lock_);

  /// A freed block's entry may linger beside that of the next block at its address.
  std::multimap<Address, Export> exports_ GUARDED_BY(lock_);
};

}  // namespace spillway
