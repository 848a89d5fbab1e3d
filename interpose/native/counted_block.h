// An RAII handle that keeps a native allocation (one that the driver has made for the program)
// counted in its device's statistics and budget until the handle is destroyed.
#pragma once

#include <utility>

#include "pools/device_allocator.h"

namespace spillway {

class CountedBlock {
 public:
  CountedBlock() = default;

  /// Takes over a block that `allocator` has already counted. Use `count` for any other block.
  CountedBlock(DeviceAllocator& allocator, const NativeBlock& block) noexcept
      : allocator_(&allocator), block_(block) {}

  static CountedBlock count(DeviceAllocator& allocator, NativeBlock block) {
    allocator.count(block);
    return {allocator, block};
  }

  CountedBlock(CountedBlock&& other) noexcept { *this = std::move(other); }
  CountedBlock& operator=(CountedBlock&& other) noexcept {
    std::swap(allocator_, other.allocator_);
    std::swap(block_, other.block_);
    return *this;
  }

  ~CountedBlock() { end(false); }

  /// Stops counting the block. `leaked` says that the program never freed it. If this thread
  /// already holds the arena's lock, a signal handler has interrupted the allocator, and the
  /// figures are left as they are.
  void end(bool leaked) noexcept {
    DeviceAllocator* allocator = std::exchange(allocator_, nullptr);
    if (allocator != nullptr && !allocator->arena().is_locked_by_this_thread()) {
      allocator->discount(block_, leaked);
    }
  }

  const NativeBlock& block() const noexcept { return block_; }

 private:
  DeviceAllocator* allocator_ = nullptr;
  NativeBlock block_;
};

}  // namespace spillway
