// Keeps a native allocation in its device's figures and budget for as long as this lives.
#pragma once

#include <utility>

#include "pools/device_allocator.h"

namespace spillway {

class CountedBlock {
 public:
  CountedBlock() = default;

  /// `block` has been counted already.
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
