// A private stream-ordered pool of the driver's on one device, for SPILLWAY_POOL=async.
#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "interpose/driver/driver.h"
#include "interpose/settings/settings.h"

namespace spillway {

class AsyncPool {
 public:
  /// Null, and why, if the device can have none. Warns if it can't have the handle type.
  static std::unique_ptr<AsyncPool> create(CUdevice device, ExportHandle handle,
                                           std::optional<size_t> threshold, std::string& why_not);

  AsyncPool(CUmemoryPool handle, bool releases_by_itself)
      : handle_(handle), releases_by_itself_(releases_by_itself) {}

  /// The block is ready for any stream. `stream` must hold none of the program's work.
  CUresult allocate(const void* owner, CUstream stream, size_t most_held, Extent& extent);
  void free(Address base) noexcept;

  /// The driver's allocations outlive a context, and the program's blocks mustn't.
  void free_all_of(const void* owner) noexcept;

  void trim_to(size_t bytes) noexcept;

  /// Leaves out what the program has allocated through the handle itself.
  size_t held() const noexcept { return held_; }
  void refresh() noexcept;

  bool releases_by_itself() const noexcept { return releases_by_itself_; }
  CUresult grant_access(CUdevice peer) noexcept;

  CUmemoryPool share_handle() noexcept {
    is_shared_ = true;
    return handle_;
  }

 private:
  struct Allocation {
    const void* owner = nullptr;  ///< Null if the driver has yet to accept its free.
    size_t size = 0;
  };
  using Allocations = std::map<Address, Allocation>;

  size_t ask_held() const noexcept REQUIRES(mutex_);
  size_t bytes_of_the_program() const noexcept REQUIRES(mutex_);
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
