// The table of the program's live native allocations, which the driver has made and Spillway only
// counts: stream-ordered blocks, managed blocks and CUDA arrays. A free looks its allocation up
// here to take it out of the device's figures.
#pragma once

#include <unordered_map>

#include "interpose/native/counted_block.h"
#include "interpose/native/device_pools.h"

namespace spillway {

class NativeAllocations {
 public:
  /// Whether a key is a device pointer or an array's handle. Each kind has its own table.
  enum class Kind : std::uint8_t { pointer, array };

  struct Allocation {
    CountedBlock counted;

    /// The context whose destruction frees the allocation, or null if it outlives every context.
    CUcontext owner = nullptr;

    /// For a stream-ordered block, the pools that it returns to when it is freed.
    DevicePools* pools = nullptr;
  };

  void add(Kind kind, Address key, Allocation allocation);

  /// Runs `call`, the driver call that frees the allocation, and returns its result. `stream` is
  /// the stream of a stream-ordered free, or null. The record is removed before the call, because
  /// the driver may give the address to another thread at once, and is put back if the call fails.
  CUresult release(Kind kind, Address key, CUstream stream, auto call) {
    Table::node_type taken = take(kind, key);
    const CUresult result = call();
    if (!taken) return result;
    Allocation& allocation = taken.mapped();
    if (result == CUDA_SUCCESS && allocation.pools != nullptr) {
      allocation.pools->note_free(stream, allocation.counted.block().bytes);
    }
    if (result != CUDA_SUCCESS) put_back(kind, std::move(taken));
    return result;
  }

  /// Removes the allocations that a destroyed context owned, and counts them as leaked.
  void forget(CUcontext ended);

 private:
  using Table = std::unordered_map<Address, Allocation>;

  Table& table(Kind kind) REQUIRES(lock_) { return tables_[static_cast<size_t>(kind)]; }
  Table::node_type take(Kind kind, Address key);
  void put_back(Kind kind, Table::node_type taken);

  SpinLock lock_;
  std::array<Table, 2> tables_ GUARDED_BY(lock_);
};

}  // namespace spillway
