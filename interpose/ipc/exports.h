// The exporting side of legacy CUDA IPC: the handles that `cuIpcGetMemHandle` has returned for
// Spillway's blocks.
//
// The driver can export only a whole segment. A block that has its segment to itself gets the
// driver's handle. A "slice", a block that shares its segment, gets a token instead (records.h).
#pragma once

#include <atomic>
#include <map>
#include <system_error>

#include "interpose/driver/driver.h"
#include "interpose/ipc/records.h"
#include "pools/heap/inspect.h"
#include "report/base/log.h"

namespace spillway {

class Exports {
 public:
  /// Stores the block's IPC handle in `handle`. A block gets the same handle for as long as it
  /// lives, and no other block ever gets that handle. The caller must not hold the arena's lock.
  CUresult handle_for(Arena& arena, const Location& block, CUipcMemHandle& handle) {
    CUipcMemHandle segment{};
    if (const CUresult result = driver().cuIpcGetMemHandle(&segment, block.segment.base))
      return result;

    const LockGuard locked(lock_);
    for (auto [each, end] = exports_.equal_range(block.base); each != end; ++each) {
      if (each->second.arena == &arena && each->second.block_id == block.id) {
        handle = each->second.handle;
        return CUDA_SUCCESS;
      }
    }
    try {
      handle = claim_segment_handle(arena, block)
                   ? segment
                   : records_.publish({segment, block.base - block.segment.base, block.size});
    } catch (const std::system_error& error) {
      WARN_ONCE(
          "cuIpcGetMemHandle can't export a block that shares its page with other blocks, because "
          "Spillway can't create the shared memory that describes it (%s); set "
          "SPILLWAY_POOL=exclusive, which needs no shared memory",
          error.what());
      return CUDA_ERROR_OPERATING_SYSTEM;
    }
    if (is_token(handle)) {
      WARN_ONCE(
          "cuIpcGetMemHandle has exported a block that shares its page with other blocks, so the "
          "process that opens the handle needs Spillway too; set SPILLWAY_POOL=exclusive to export "
          "handles that any process can open");
    }
    exports_.emplace(block.base, Export{&arena, block.id, handle});
    any_ = true;
    return CUDA_SUCCESS;
  }

  /// Call this after the block at `address` has been freed. If the block was exported, its entry is
  /// dropped, and its token can no longer be opened.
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

  /// Drops the entries between `first` and `last`, inclusive, whose blocks are no longer live.
  void prune_between(Address first, Address last) {
    const LockGuard locked(lock_);
    for (auto next = exports_.lower_bound(first); next != exports_.end() && next->first <= last;) {
      const auto entry = next++;
      const auto& [arena, block_id, handle] = entry->second;
      const std::optional<Location> now = locate(*arena, entry->first);
      if (now && now->id == block_id) continue;
      if (is_token(handle)) records_.withdraw(handle);
      exports_.erase(entry);
    }
    any_ = !exports_.empty();
  }

  /// Whether `exports_` has any entry, so that a free can usually skip the lock.
  std::atomic<bool> any_{false};
  SpinLock lock_;
  SliceRecords records_ GUARDED_BY(lock_);

  /// Keyed by the block's address. This is a multimap because the address may be reused and
  /// exported again before the freed block's entry has been pruned.
  std::multimap<Address, Export> exports_ GUARDED_BY(lock_);
};

}  // namespace spillway
