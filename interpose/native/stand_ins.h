// Tracks stand-ins: blocks that Spillway has served in place of a stream-ordered pool's own, as
// when the pool had no room. The driver doesn't know that they belong to the pool, so Spillway adds
// them to the answers of `cuMemPoolGetAttribute`, and the program's figures still add up.
#pragma once

#include <map>

#include "interpose/native/device_pools.h"
#include "pools/base/spin_lock.h"

namespace spillway {

class StandIns {
 public:
  struct StandIn {
    CUmemoryPool pool = nullptr;
    size_t bytes = 0;
    CUcontext context = nullptr;
  };

  bool any() const noexcept { return any_.load(std::memory_order_acquire); }
  void add(Address address, const StandIn& block);

  /// Removes and returns the stand-in at `address`, if there is one. Call this before the block is
  /// freed, because another thread may get the same address at once.
  std::optional<StandIn> take(Address address);

  /// Returns the pool of the stand-in that starts at `address`. Returns null if there is no such
  /// stand-in, or if its pool has been destroyed.
  CUmemoryPool pool_of(Address address);

  /// Raises the pool's high-water marks to its current figures plus its stand-ins. Call this after
  /// each request to a pool that is short of room.
  void follow(CUmemoryPool pool);

  /// Adds the pool's stand-ins to `figure`, the driver's value of a USED_MEM or RESERVED_MEM
  /// attribute.
  void correct(CUmemoryPool pool, CUmemPool_attribute attribute, cuuint64_t& figure);

  /// Clears the high-water mark that `attribute` names, when the program resets the driver's.
  void reset(CUmemoryPool pool, CUmemPool_attribute attribute);

  /// Drops a destroyed pool's figures. Its stand-ins stay live, and then belong to no pool.
  void forget(CUmemoryPool destroyed);

  /// Drops those stand-ins of a destroyed context whose memory was destroyed with it, as `is_gone`
  /// tells. Returns whether there were any.
  bool forget(CUcontext ended, bool (*is_gone)(Address block));

 private:
  struct Figures {
    size_t bytes = 0;

    /// The high-water marks of the pool's own memory and its stand-ins together.
    size_t most_used = 0;
    size_t most_reserved = 0;
  };
  using Blocks = std::map<Address, StandIn>;

  Blocks::iterator erase(Blocks::iterator block) REQUIRES(lock_);

  std::atomic<bool> any_{false};
  SpinLock lock_;
  Blocks blocks_ GUARDED_BY(lock_);
  std::map<CUmemoryPool, Figures> pools_ GUARDED_BY(lock_);
};

}  // namespace spillway
