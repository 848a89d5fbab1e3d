// Maps each CUDA stream that the program has allocated in to its `Account`, which holds the figures
// that reports list for that stream.
#pragma once

#include <array>
#include <cstdio>
#include <map>
#include <tuple>

#include "interpose/driver/driver.h"
#include "pools/device_allocator.h"
#include "report/stacks/given_names.h"

namespace spillway {

class CudaStreams {
 public:
  /// Returns the stream's account on `device`, opening it on first use. The context is part of the
  /// key because the default stream has the same handle in every context.
  Account& open(CUstream stream, CUcontext context, DeviceAllocator& device) {
    const LockGuard locked(lock_);
    const Key key{stream, context, &device};
    if (const auto found = streams_.find(key); found != streams_.end()) return *found->second;
    const Address handle = stream == CU_STREAM_LEGACY ? 0 : reinterpret_cast<Address>(stream);
    Account& account = device.open_account(new_account_id(), 0, name_of(stream), handle);
    streams_.emplace(key, &account);
    return account;
  }

  /// Returns the id of the stream's account, or 0 if it has none. CU_STREAM_PER_THREAD never has
  /// one, because its requests are charged to the thread's account.
  std::uint64_t id_of(CUstream stream, CUcontext context, DeviceAllocator& device) {
    const LockGuard locked(lock_);
    const auto found = streams_.find({stream, context, &device});
    return found != streams_.end() ? found->second->id : 0;
  }

  /// Closes the accounts of a stream that is about to be destroyed. Blocks that were allocated in
  /// the stream stay live, and stay charged to those accounts.
  void forget(CUstream stream) {
    const LockGuard locked(lock_);
    auto each = streams_.lower_bound({stream, nullptr, nullptr});
    while (each != streams_.end() && std::get<CUstream>(each->first) == stream) each = close(each);
    GivenNames::of_streams().forget(reinterpret_cast<Address>(stream));
  }

  /// Updates the streams' names in `listed`, which must be sorted by id. The program may have named
  /// a stream after its account was opened.
  void update_names(std::vector<Account>& listed) {
    const LockGuard locked(lock_);
    for (const auto& [key, account] : streams_) {
      const auto found = std::ranges::lower_bound(listed, account->id, {}, &Account::id);
      if (found != listed.end() && found->id == account->id)
        found->name = name_of(std::get<CUstream>(key));
    }
  }

  void forget(CUcontext ended) {
    const LockGuard locked(lock_);
    for (auto each = streams_.begin(); each != streams_.end();) {
      each = std::get<CUcontext>(each->first) == ended ? close(each) : std::next(each);
    }
  }

 private:
  using Key = std::tuple<CUstream, CUcontext, DeviceAllocator*>;
  using Table = std::map<Key, Account*>;

  static std::string name_of(CUstream stream) {
    std::string given = GivenNames::of_streams().find(reinterpret_cast<Address>(stream));
    if (!given.empty()) return given;
    if (stream == CU_STREAM_LEGACY) return "default";
    std::array<char, 24> text{};
    std::snprintf(text.data(), text.size(), "%p", static_cast<void*>(stream));
    return text.data();
  }

  Table::iterator close(Table::iterator entry) REQUIRES(lock_) {
    const auto& [stream, context, device] = entry->first;
    device->close_account(entry->second->id, name_of(stream));
    return streams_.erase(entry);
  }

  SpinLock lock_;
  Table streams_ GUARDED_BY(lock_);
};

/// Incremented when a stream, a stream-ordered pool or a context is destroyed. The driver may reuse
/// the handle, so a thread must discard what it has cached about handles under an older value.
inline constinit std::atomic<std::uint64_t> handle_epoch{1};

}  // namespace spillway
