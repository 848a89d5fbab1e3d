// Tracks the stream-ordered pools (`CUmemoryPool`) that the program allocates from on one device:
// the device's default pool, and the pools that the program has created. The budget uses this to
// count their memory, and to trim them when the device is short.
#pragma once

#include <atomic>
#include <map>

#include "interpose/driver/driver.h"

namespace spillway {

class DevicePools final : public ProgramPools {
 public:
  explicit DevicePools(CUdevice device) : device_(device) {}

  bool in_use() const noexcept override { return in_use_; }
  size_t held() noexcept override;
  void trim() noexcept override;

  /// Registers the device's default pool. Call this before a stream-ordered request. Until the
  /// first call, Spillway asks the driver nothing about pools.
  void begin_use();

  void add(CUmemoryPool pool, bool exportable);

  /// Call this before the driver destroys the pool, so that no other thread queries a dead handle.
  void remove(CUmemoryPool pool);

  bool has(CUmemoryPool pool);
  bool is_exportable(CUmemoryPool pool);

  /// Returns the device's current pool, which `cuMemAllocAsync` uses, or null on an error.
  CUmemoryPool current() const noexcept;

  /// A pool can reuse a freed block at once in the stream that freed it, but only later in other
  /// streams. These three functions estimate how many bytes a stream can reuse without growing the
  /// pool. Only the stream that freed most recently is tracked, and any other stream gets 0.
  void note_free(CUstream stream, size_t bytes) noexcept;
  void note_allocation(size_t bytes) noexcept {
    set_reusable_bytes(saturating_sub(reusable_bytes_, bytes));
  }
  size_t reusable_in(CUstream stream) const noexcept {
    return stream == last_freeing_stream_ ? reusable_bytes_.load() : 0;
  }

 private:
  void set_reusable_bytes(size_t bytes) noexcept {
    reusable_bytes_.store(bytes, std::memory_order_relaxed);
  }

  CUdevice device_;
  std::atomic<bool> in_use_{false};
  std::atomic<CUstream> last_freeing_stream_{nullptr};
  std::atomic<size_t> reusable_bytes_{0};

  /// Held across driver calls on the pools, so that no pool is destroyed during a call.
  Mutex mutex_;

  /// Every known pool, and whether it can be exported.
  std::map<CUmemoryPool, bool> exportable_ GUARDED_BY(mutex_);
  size_t last_held_ GUARDED_BY(mutex_) = 0;
};

/// Returns a pool attribute that is a number of bytes, or 0 if the query fails.
size_t pool_figure(CUmemoryPool pool, CUmemPool_attribute attribute) noexcept;

}  // namespace spillway
