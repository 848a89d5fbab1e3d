// A private stream-ordered pool of managed memory, which needs CUDA 13.0. Spilled `cuMemAllocAsync`
// requests get their managed memory from here, because their blocks have to outlive the context. A
// pool's memory does, and memory from `cuMemAllocManaged` doesn't.
#pragma once

#include <atomic>

#include "interpose/driver/driver.h"
#include "pools/base/thread_safety.h"

namespace spillway {

class ManagedPool {
 public:
  /// Allocates `extent.size` bytes and sets `extent.base`. Creates the pool on first use. The call
  /// synchronizes `stream`, so that any stream can use the memory on return. That stream must
  /// therefore hold none of the program's work.
  CUresult allocate(Extent& extent, CUstream stream);

  /// Frees the memory and trims the pool at once. Memory cached in the pool would occupy host
  /// memory that the spill limit doesn't count.
  void free(const Extent& extent) noexcept;

  bool exists() const noexcept { return handle_ != nullptr; }

  /// Whether an attempt to create the pool has shown that the driver has no managed pools.
  bool is_unsupported() const noexcept { return is_unsupported_; }

 private:
  CUresult create();

  Mutex creating_;
  std::atomic<CUmemoryPool> handle_{nullptr};
  std::atomic<bool> is_unsupported_{false};
};

}  // namespace spillway
