// Counts the host memory that the program has pinned (`cuMemHostAlloc`, `cuMemHostRegister`), for
// reports. This memory belongs to no device, and Spillway neither pools nor limits it.
#pragma once

#include <map>
#include <memory>

#include "interpose/driver/cuda_abi.h"
#include "pools/base/spin_lock.h"
#include "pools/stats/ledger.h"

namespace spillway {

class PinnedMemory {
 public:
  void add(Address address, size_t bytes, SiteId site, CUcontext owner) {
    const LockGuard locked(lock_);
    if (ledger_ == nullptr) ledger_ = std::make_unique<Ledger>();
    blocks_[address] = {owner, ++last_serial_};
    ledger_->add(address, bytes, site);
  }

  /// Runs `call`, the driver call that frees or unregisters the block, and returns its result. The
  /// driver may give the address to another thread before the record is removed here, so the serial
  /// number makes sure that the other thread's new record stays.
  CUresult release(Address address, auto call) {
    const std::uint64_t serial = serial_at(address);
    const CUresult result = call();
    const LockGuard locked(lock_);
    const auto found = blocks_.find(address);
    if (result == CUDA_SUCCESS && found != blocks_.end() && found->second.serial == serial) {
      blocks_.erase(found);
      ledger_->remove(address);
    }
    return result;
  }

  /// Removes the blocks that a destroyed context owned, and counts them as leaked.
  void forget(CUcontext ended) {
    const LockGuard locked(lock_);
    for (const auto& [address, block] : blocks_) {
      if (block.owner == ended) ledger_->abandon(address);
    }
    std::erase_if(blocks_, [&](const auto& each) { return each.second.owner == ended; });
  }

  /// Returns nothing if the program has never pinned memory.
  std::optional<LedgerUsage> describe() {
    const LockGuard locked(lock_);
    return ledger_ != nullptr ? std::optional(ledger_->describe()) : std::nullopt;
  }

 private:
  struct Pinned {
    CUcontext owner = nullptr;
    std::uint64_t serial = 0;
  };

  std::uint64_t serial_at(Address address) {
    const LockGuard locked(lock_);
    const auto found = blocks_.find(address);
    return found != blocks_.end() ? found->second.serial : 0;
  }

  SpinLock lock_;
  std::unique_ptr<Ledger> ledger_ GUARDED_BY(lock_);
  std::map<Address, Pinned> blocks_ GUARDED_BY(lock_);
  std::uint64_t last_serial_ GUARDED_BY(lock_) = 0;
};

}  // namespace spillway
