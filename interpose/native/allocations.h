// The program's stream-ordered blocks, managed blocks and arrays that the driver has made.
#pragma once

#include <unordered_map>

#include "interpose/native/counted_block.h"
#include "interpose/native/device_pools.h"

namespace spillway {

class NativeAllocations {
 public:
  enum class Kind : std::uint8_t { pointer, array };

  struct Allocation {
    CountedBlock counted;
    CUcontext owner = nullptr;     ///< The context that it ends with, or null if it outlives them.
    DevicePools* pools = nullptr;  ///< Where a stream-ordered block goes back to.
  };

  void add(Kind kind, Address key, Allocation allocation);

  /// `call` has the driver free it, in `stream` if that isn't null. The record is taken out first,
  /// since the driver may give its address to another thread at once.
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
