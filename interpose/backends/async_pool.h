// The private stream-ordered pool (`CUmemoryPool`) that serves one device's `cuMemAlloc` requests
// under SPILLWAY_POOL=async. All contexts of the device share the pool, each through its own
// `AsyncBackend`.
#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "interpose/driver/driver.h"
#include "interpose/settings/settings.h"

namespace spillway {

class AsyncPool {
 public:
  /// Creates the pool, with `threshold` as its release threshold if one is given. On failure,
  /// returns null and sets `why_not`. If only the export handle type is unavailable, warns and
  /// creates a pool that can't be exported.
  static std::unique_ptr<AsyncPool> create(CUdevice device, ExportHandle handle,
                                           std::optional<size_t> threshold, std::string& why_not);

  AsyncPool(CUmemoryPool handle, bool releases_by_itself)
      : handle_(handle), releases_by_itself_(releases_by_itself) {}

  /// Allocates `extent.size` bytes for the backend `owner`, and sets `extent.base`. Fails with
  /// CUDA_ERROR_OUT_OF_MEMORY if the pool would then hold more than `most_held` bytes.
  ///
  /// The call synchronizes `stream`, so that any stream can use the block on return. That stream
  /// must therefore hold none of the program's work.
  CUresult allocate(const void* owner, CUstream stream, size_t most_held, Extent& extent);
  void free(Address base) noexcept;

  /// Frees every block of `owner`, whose context has been destroyed. The driver keeps a pool's
  /// allocations when a context ends, but the program expects `cuMemAlloc` memory to end with it.
  void free_all_of(const void* owner) noexcept;

  /// Asks the driver to shrink the pool until `held` is about `bytes`.
  void trim_to(size_t bytes) noexcept;

  /// Returns the device memory that the pool had reserved when the driver was last asked, without
  /// the blocks that the program has allocated through `share_handle`. `refresh` asks again.
  size_t held() const noexcept { return held_; }
  void refresh() noexcept;

  /// Whether the pool has a release threshold, above which the driver releases memory without a
  /// trim.
  bool releases_by_itself() const noexcept { return releases_by_itself_; }
  CUresult grant_access(CUdevice peer) noexcept;

  /// Returns the pool's handle for `spillway_pool_handle`. From then on, the program may allocate
  /// from the pool directly.
  CUmemoryPool share_handle() noexcept {
    is_shared_ = true;
    return handle_;
  }

 private:
  struct Allocation {
    /// Null for an orphan: a block that the driver has refused to free. The free is repeated at the
    /// next allocation or trim.
    const void* owner = nullptr;
    size_t size = 0;
  };
  using Allocations = std::map<Address, Allocation>;

  /// Queries the driver for the value of `held`. Returns the previous value if the query fails.
  size_t query_held() const noexcept REQUIRES(mutex_);

  /// Returns the bytes that the program has allocated from the pool directly.
  size_t bytes_allocated_by_program() const noexcept REQUIRES(mutex_);
  void release(Allocations::iterator allocation) noexcept REQUIRES(mutex_);
  void release_all_of(const void* owner) noexcept REQUIRES(mutex_);

  CUmemoryPool handle_;
  bool releases_by_itself_;
  std::atomic<bool> is_shared_{false};
  std::atomic<size_t> held_{0};

  Mutex mutex_;
  Allocations allocations_ GUARDED_BY(mutex_);
  size_t allocated_ GUARDED_BY(mutex_) = 0;
  bool has_orphans_ GUARDED_BY(mutex_) = false;
};

}  // namespace spillway
