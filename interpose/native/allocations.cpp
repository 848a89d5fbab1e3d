#include "interpose/native/allocations.h"

namespace spillway {

/// The key may still have a record, if a graph has freed the earlier block without passing through
/// a hook. The new record then replaces it.
void NativeAllocations::add(Kind kind, Address key, Allocation allocation) {
  const LockGuard locked(lock_);
  table(kind).insert_or_assign(key, std::move(allocation));
}

NativeAllocations::Table::node_type NativeAllocations::take(Kind kind, Address key) {
  const LockGuard locked(lock_);
  return table(kind).extract(key);
}

void NativeAllocations::put_back(Kind kind, Table::node_type taken) {
  const LockGuard locked(lock_);
  table(kind).insert(std::move(taken));
}

void NativeAllocations::forget(CUcontext ended) {
  const LockGuard locked(lock_);
  for (Table& each : tables_) {
    for (auto& [key, allocation] : each) {
      if (allocation.owner == ended) allocation.counted.end(true);
    }
    std::erase_if(each, [&](const auto& entry) { return entry.second.owner == ended; });
  }
}

}  // namespace spillway
