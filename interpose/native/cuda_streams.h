// The CUDA streams that the program has allocated in, each with its entry in reports.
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
  /// Finds or starts the entry. The context tells the default streams apart.
  Account& open(CUstream stream, CUcontext context, DeviceAllocator& device) {
    const LockGuard locked(lock_);
    const Key key{stream, context, &device};
    if (const auto found = streams_.find(key); found != streams_.end()) return *found->second;
    Account& usage = device.open_account(new_account_id(), 0, name_of(stream));
    streams_.emplace(key, &usage);
    return usage;
  }

  /// 0 if it has no entry, as a thread's own default stream never does.
  std::uint64_t id_of(CUstream stream, CUcontext context, DeviceAllocator& device) {
    const LockGuard locked(lock_);
    const auto found = streams_.find({stream, context, &device});
    return found != streams_.end() ? found->second->id : 0;
  }

  /// For a stream that is about to be destroyed. What was allocated in it lives on.
  void forget(CUstream stream) {
    const LockGuard locked(lock_);
    auto each = streams_.lower_bound({stream, nullptr, nullptr});
    while (each != streams_.end() && std::get<CUstream>(each->first) == stream) each = close(each);
    GivenNames::of_streams().forget(reinterpret_cast<Address>(stream));
  }

  /// A stream may be named after its first request.
  void update_names(std::vector<Account>& listed) {
    const LockGuard locked(lock_);
    for (const auto& [key, usage] : streams_) {
      const auto found = std::ranges::lower_bound(listed, usage->id, {}, &Account::id);
      if (found != listed.end() && found->id == usage->id)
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

/// Changes when a stream, a pool or a context ends. What a thread remembers of them is then void.
inline constinit std::atomic<std::uint64_t> handle_epoch{1};

}  // namespace spillway
